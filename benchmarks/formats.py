"""Each format's decode and prefill over any4's, on the engine's program with SmolLM2-1.7B's shapes.

Usage: python benchmarks/formats.py [--formats NAME ...] [--sets NAME ...] [--rounds N]

The codes are random, so nothing is downloaded or fitted. The head has the format that `QuantConfig`
gives it. Formats take turns, and a ratio is the median of the rounds'. Each holds about 1 GB.
Run it with nothing else running.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from anybit import EngineConfig, QuantConfig
from anybit.backends.cpu import _native, kernels
from anybit.backends.cpu.isa import instruction_set
from anybit.backends.cpu.threads import limit_torch_threads, thread_count
from anybit.cli.reports import table
from anybit.engine.model import Model
from anybit.formats.spec import Parts, Spec
from anybit.ir.step import PAGE_TOKENS, Capacity, GraphRunnable
from anybit.ir.values import Matrix
from anybit.models.weights import Mapped

# Width, the MLP's width, heads, KV heads and layers.
SHAPES = {"1.7B": (2048, 8192, 32, 32, 24), "135M": (576, 1536, 9, 3, 30)}
VOCABULARY = 49152
PROMPT_TOKENS, NEW_TOKENS = 512, 16
PAGES = list(range(PROMPT_TOKENS // PAGE_TOKENS))


@cache
def random_parts(spec: Spec) -> Parts:
    parts = spec.empty_parts()
    for name, part in parts.items():
        if name == "row_scales":
            part.fill_(1e-4)
        elif part.is_floating_point():
            part.normal_()
        else:
            part.random_(*((0, 256) if name == "codes" else (-63, 64)))
    return parts


def random_matrix(format: str, rows: int, cols: int) -> Matrix:
    spec = Spec(format, 32, False, rows, cols)
    parts = dict(random_parts(spec))
    if "col_scales" in parts:  # as in a real model, where no two layers share a rotation
        parts["col_scales"] = torch.randn_like(parts["col_scales"])
    return Matrix(rows, cols, kernels.pack(spec, parts), spec)


def random_model(size: str, format: str, head: str) -> Model:
    width, inner, heads, kv_heads, layers = SHAPES[size]
    keys = width // heads * kv_heads
    rows = {"self_attn.q": width, "self_attn.k": keys, "self_attn.v": keys, "self_attn.o": width}
    rows |= {"mlp.gate": inner, "mlp.up": inner, "mlp.down": width}
    matrices = {"model.embed_tokens.weight": random_matrix(head, VOCABULARY, width)}
    norms = ["model.norm.weight"]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        norms += [f"{layer}.{name}_layernorm.weight" for name in ("input", "post_attention")]
        for name, count in rows.items():
            cols = inner if name == "mlp.down" else width
            matrices[f"{layer}.{name}_proj.weight"] = random_matrix(format, count, cols)
    random_parts.cache_clear()
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": True,
    }
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.json").write_text(json.dumps(config))
        save_file({key: torch.ones(width) for key in norms}, Path(name) / "model.safetensors")
        return Model(Path(name), "cpu", mapped=Mapped(matrices))


def default_head(format: str) -> str:
    return QuantConfig(format).scheme_for(is_embedding=True).format


def decode(program: GraphRunnable) -> int:
    for position in range(NEW_TOKENS):
        program.run([([position], position, PAGES, 1)])
    return NEW_TOKENS


def prefill(program: GraphRunnable) -> int:
    program.run([(list(range(PROMPT_TOKENS)), 0, PAGES, 1)])
    return PROMPT_TOKENS


def race(programs: dict[str, GraphRunnable], task, rounds: int, clock) -> list[list[str]]:
    rates: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(rounds):
        for name, program in programs.items():
            start = clock()
            rates[name].append(task(program) / (clock() - start))
    lines = []
    for name, own in rates.items():
        ratios = [a / b for a, b in zip(own, rates["any4"], strict=True)]
        figures = f"{statistics.median(own):.1f}", f"{statistics.median(ratios):.2f}"
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        lines.append([instruction_set().name, task.__name__, name, *figures, spread])
    return lines


def main() -> None:
    usable = [each.name for each in _native.instruction_sets() if each.supported]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SHAPES, default="1.7B")
    parser.add_argument("--formats", nargs="+", default=["trellis4", "trellis3"])
    parser.add_argument("--head", help="one format for every model's head")
    parser.add_argument("--sets", nargs="+", choices=usable, default=usable[:0:-1] or usable)
    parser.add_argument("--rounds", type=int, default=15, help="of decode")
    parser.add_argument("--prefill-rounds", type=int, default=3, help="for the first set only")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    limit_torch_threads()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    models = {
        name: random_model(arguments.model, name, arguments.head or default_head(name))
        for name in dict.fromkeys(["any4", *arguments.formats])
    }
    capacity = Capacity(PROMPT_TOKENS, 1, PROMPT_TOKENS, len(PAGES))
    lines = [["set", "task", "format", "tokens/s", "over any4", "range"]]
    for name in arguments.sets:
        os.environ["ANYBIT_CPU_ISA"] = name
        instruction_set.cache_clear()
        programs = {
            format: each.capture(EngineConfig(), capacity) for format, each in models.items()
        }
        lines += race(programs, decode, arguments.rounds, clock)
        if name == arguments.sets[0] and arguments.prefill_rounds:
            lines += race(programs, prefill, arguments.prefill_rounds, clock)
    print(f"threads: {thread_count()}\n{table(lines)}")


if __name__ == "__main__":
    main()
