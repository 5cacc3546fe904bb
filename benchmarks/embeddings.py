"""Embedding and reranking against sentence-transformers in fp32, in one run.

    python benchmarks/embeddings.py [MODEL] [--text FILE] [--cpu-time]

Both get the same texts of mixed lengths, and each is timed from texts to results. anybit runs with
its defaults, and sentence-transformers at the best of several batch sizes. Rounds alternate.
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import anybit

TEXT = Path(__file__).parents[2] / "shared/data/wikitext-2/test.txt"


def mixed_texts(path: Path, count: int) -> list[str]:
    """Queries, sentences and paragraphs, a third each. Some paragraphs are past the window."""
    lines = path.read_text(encoding="utf-8").splitlines()
    chance = random.Random(0)
    paragraphs = chance.sample([words for each in lines if len(words := each.split()) > 40], count)
    limits = [chance.randint(*((3, 12), (13, 40), (41, 300))[at % 3]) for at in range(count)]
    return [" ".join(words[:limit]) for words, limit in zip(paragraphs, limits, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--text", type=Path, default=TEXT, help="a paragraph on each line")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--route", choices=["native", "eager"])
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    texts = mixed_texts(arguments.text, arguments.texts)
    config = anybit.EngineConfig(device="cpu", route=arguments.route)
    engine = anybit.Engine.from_pretrained(arguments.model, config)
    ranks, query = engine.encoder.ranks, texts[0]
    peer = (CrossEncoder if ranks else SentenceTransformer)(
        arguments.model, device="cpu", model_kwargs={"dtype": torch.float32}
    )

    def ours(some: list[str]) -> np.ndarray:
        if not ranks:
            return engine.embed(some, truncate=True)
        found = sorted(engine.rerank(query, some, truncate=True), key=lambda each: each.index)
        return np.array([each.score for each in found])

    def theirs(some: list[str], batch_size: int) -> np.ndarray:
        if ranks:
            return peer.predict([(query, each) for each in some], batch_size=batch_size)
        return peer.encode(some, batch_size=batch_size)

    def timed(run, *given) -> tuple[float, np.ndarray]:
        start = clock()
        result = run(*given)
        return len(texts) / (clock() - start), result

    ours(texts[:16]), theirs(texts[:16], 16)
    rates = {size: timed(theirs, texts, size)[0] for size in arguments.batch_sizes}
    print("peer, by batch size:", {size: round(rate) for size, rate in rates.items()})
    best = max(rates, key=rates.__getitem__)
    own_rate, peer_rate = 0.0, rates[best]
    for _ in range(arguments.rounds):
        (own, found), (other, wanted) = timed(ours, texts), timed(theirs, texts, best)
        own_rate, peer_rate = max(own_rate, own), max(peer_rate, other)
    print(f"{arguments.model}, {engine.route} route, {torch.get_num_threads()} threads")
    print(f"texts/s: anybit {own_rate:.0f}, sentence-transformers {peer_rate:.0f} (batch {best})")
    print(f"ratio: {own_rate / peer_rate:.2f}")
    if ranks:
        orders = (each.argsort().argsort() for each in (found, wanted))
        print(
            f"largest error of a score: {np.abs(found - wanted).max():.4f}, in a range of", end=" "
        )
        print(f"{np.ptp(wanted):.1f}; Spearman: {np.corrcoef(*orders)[0, 1]:.4f}")
    else:
        cosines = torch.cosine_similarity(torch.from_numpy(found), torch.from_numpy(wanted))
        print(f"cosine to fp32: least {cosines.min():.4f}, mean {cosines.mean():.4f}")


if __name__ == "__main__":
    main()
