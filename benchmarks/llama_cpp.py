"""any4 on the engine, beside llama.cpp built for this CPU, in alternating runs.

Usage: python benchmarks/llama_cpp.py DIR [--model NAME] [--rounds N] [--rows ROW ...]

DIR holds llama.cpp's source in DIR/llama.cpp, and in DIR/build/bin its llama-bench,
llama-batched-bench and llama-quantize, built with -DGGML_NATIVE=ON. The GGUF files are made there,
which needs `pip install gguf sentencepiece`. Run it with nothing else running.

For each row, every type runs once with flash attention on and off, and the fastest is the peer.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from peers import gguf_file, run

from anybit import Engine, QuantConfig
from anybit.apps.open_model import open_folder
from anybit.backends.cpu.threads import limit_torch_threads, thread_count
from anybit.cli.reports import table
from anybit.measure.engine import decode_rate, prefill_rate, random_prompt

TYPES = ("Q4_0", "Q4_K_M", "IQ4_XS")
ROWS = ("prefill", "decode", "deep", "streams")
PROMPT, DEPTH, STREAMS, STREAM_PROMPT = 512, 2048, 16, 16


def their_rate(peer: Path, row: str, file: Path, flash: str, tokens: int) -> float:
    shared = "-m", file, "-t", thread_count(), "-fa", flash
    if row == "streams":
        sizes = "-c", 4096, "-npp", STREAM_PROMPT, "-ntg", tokens // 2, "-npl", STREAMS
        output = run(
            peer / "build/bin/llama-batched-bench", *shared, *sizes, "--output-format", "jsonl"
        )
        return float(json.loads(output.strip().splitlines()[-1])["speed_tg"])
    sizes = {
        "prefill": ("-p", PROMPT, "-n", 0),
        "decode": ("-p", 0, "-n", tokens),
        "deep": ("-p", 0, "-n", tokens, "-d", DEPTH),
    }[row]
    output = run(peer / "build/bin/llama-bench", *shared, *sizes, "-r", 1, "-o", "json")
    return float(json.loads(output)[0]["avg_ts"])


def our_rate(engine: Engine, row: str, tokens: int, context: list[int]) -> float:
    if row == "prefill":
        return prefill_rate(engine, PROMPT)
    if row == "streams":
        return decode_rate(
            engine, tokens // 2, [random_prompt(engine, STREAM_PROMPT) for _ in range(STREAMS)]
        )
    return decode_rate(engine, tokens, [context if row == "deep" else []])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("peer", type=Path, metavar="DIR")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--tokens", type=int, default=128, help="to decode; half as many for each stream"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()

    limit_torch_threads()
    peer, tokens, files = (
        arguments.peer,
        arguments.tokens,
        {kind: gguf_file(arguments.peer, arguments.model, kind) for kind in TYPES},
    )
    engine = Engine.from_pretrained(open_folder(arguments.model, QuantConfig(), (), print))
    context = random_prompt(engine, DEPTH)
    prefill_rate(engine, PROMPT)  # warms up, as llama-bench does
    lines = [["row", "anybit", "llama.cpp", "ratio", "range", "peer"]]
    for row in arguments.rows:
        tried = {
            (kind, flash): their_rate(peer, row, files[kind], flash, tokens)
            for kind in TYPES
            for flash in ("on", "off")
        }
        print(row, {key: round(rate, 1) for key, rate in tried.items()}, file=sys.stderr)
        kind, flash = max(tried, key=tried.__getitem__)
        pairs = [
            (
                their_rate(peer, row, files[kind], flash, tokens),
                our_rate(engine, row, tokens, context),
            )
            for _ in range(arguments.rounds)
        ]
        theirs, ours = (f"{statistics.median(rates):.1f}" for rates in zip(*pairs, strict=True))
        ratios = [own / other for other, own in pairs]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        lines.append(
            [
                row,
                ours,
                theirs,
                f"{statistics.median(ratios):.2f}",
                spread,
                f"{kind}, flash {flash}",
            ]
        )
        print(*lines[-1], file=sys.stderr)
    print(f"{arguments.model}, tokens a second, threads: {thread_count()}\n{table(lines)}")


if __name__ == "__main__":
    main()
