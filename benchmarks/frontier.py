"""Decode speed against KL divergence, for the models that accuracy.py made and scored.

Usage: python benchmarks/frontier.py LLAMA_CPP OUT/MODEL [--rounds N]

Every model takes its turn in each round. llama.cpp's types run with flash attention on and off, and
the faster counts. Run it with nothing else running. It writes frontier.svg into the folder.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

from llama_cpp import their_rate
from peers import GGUF_TYPES

from anybit import Engine
from anybit.backends.cpu.threads import limit_torch_threads
from anybit.cli.reports import table
from anybit.measure.chart import Series, divergence_chart
from anybit.measure.engine import decode_rate


def ways_to_time(method: str, arguments: argparse.Namespace) -> list[partial[float]]:
    folder, peer, tokens = arguments.folder, arguments.peer, arguments.tokens
    if method in GGUF_TYPES:
        file = peer / f"{folder.name}-imatrix-{method}.gguf"
        return [partial(their_rate, peer, "decode", file, flash, tokens) for flash in ("on", "off")]
    if not (folder / method).is_dir():
        return []
    engine = Engine.from_pretrained(folder / method)
    decode_rate(engine, 8)  # warms up, as llama-bench does
    return [partial(decode_rate, engine, tokens)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("peer", type=Path, metavar="LLAMA_CPP")
    parser.add_argument("folder", type=Path, metavar="OUT/MODEL")
    parser.add_argument("--windows", type=int, default=16, help="as given to accuracy.py")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()

    limit_torch_threads()
    ending = f"-{arguments.windows}.json"
    divergences = {
        path.name.removesuffix(ending): json.loads(path.read_text())["prose"]["kl_divergence"]
        for path in sorted(arguments.folder.glob(f"*{ending}"))
    }
    ways = [(method, way) for method in divergences for way in ways_to_time(method, arguments)]
    rounds = [[way() for _, way in ways] for _ in range(arguments.rounds)]
    rates: dict[str, float] = {}
    for (method, _), own in zip(ways, zip(*rounds, strict=True), strict=True):
        rates[method] = max(rates.get(method, 0), statistics.median(own))

    points = {method: (rate, divergences[method]) for method, rate in rates.items()}
    ours = {method: each for method, each in points.items() if method not in GGUF_TYPES}
    lines = [["method", "tokens/s", "KL", "ours that is faster and closer"]]
    for method, (rate, divergence) in points.items():
        better = [name for name, (r, d) in ours.items() if r > rate and d < divergence]
        lines.append([method, f"{rate:.1f}", f"{divergence:.4f}", ", ".join(better) or "none"])
    print(table(lines))

    families: dict[str, list[tuple[float, float, str]]] = {}
    for method, point in points.items():
        effort, _, what = method.partition("-")
        family = f"anybit, {effort}" if what else "llama.cpp"
        families.setdefault(family, []).append(
            (*point, "" if what in GGUF_TYPES else what or method)
        )
    series = [Series(name, own) for name, own in families.items()]
    title = f"{arguments.folder.name}: KL divergence on prose against decode speed"
    chart = divergence_chart(series, title, "tokens a second")
    (arguments.folder / "frontier.svg").write_text(chart)


if __name__ == "__main__":
    main()
