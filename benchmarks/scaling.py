"""What ten times the job costs: `python benchmarks/scaling.py [--rows ROW ...]`.

Prompts and requests run on SmolLM2-135M. Calibration and layers use a random Llama of its width
with a small vocabulary, at effort `balanced` with a budget, on random tokens. Run it with
nothing else running.
"""

import argparse
import timeit
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import anybit
from anybit.apps.open_model import open_folder
from anybit.cli.reports import table
from anybit.measure.engine import random_prompt
from anybit.store.writers import finish_writes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Job = Callable[[], object]


def generating(count: int, length: int, tokens: int) -> Job:
    engine = anybit.Engine.from_pretrained(open_folder(MODEL, anybit.QuantConfig()))
    finish_writes()
    params = anybit.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    engine.generate(random_prompt(engine, 64), params)
    prompts = [random_prompt(engine, length) for _ in range(count)]
    return lambda: engine.generate(prompts, params)


def random_llama(layers: int) -> torch.nn.Module:
    config = LlamaConfig(
        num_hidden_layers=layers, hidden_size=576, intermediate_size=1536, num_attention_heads=9,
        num_key_value_heads=3, vocab_size=256, tie_word_embeddings=True,
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config)


def quantizing(layers: int, tokens: int) -> Job:
    model, config = random_llama(layers), anybit.QuantConfig(bits=4, effort="balanced")
    batches = torch.randint(256, (tokens // 512, 1, 512)).unbind()
    return lambda: anybit.quantize(model, config, calibration=batches)


# The usual size, and the job at a size.
ROWS: dict[str, tuple[int, Callable[[int], Job]]] = {
    "prompt tokens": (512, lambda size: generating(1, size, 1)),
    "requests": (32, lambda size: generating(size, 16, 16)),
    "calibration tokens": (16_384, lambda size: quantizing(1, size)),
    "layers": (2, lambda size: quantizing(size, 1024)),
}


def cost(job: Job) -> tuple[float, int]:
    """Seconds, and the peak of memory beyond what was held before."""
    seconds = []
    peak = anybit.measure.peak_memory(lambda: seconds.append(timeit.timeit(job, number=1)))
    return seconds[0], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    torch.manual_seed(0)
    lines = [["ten times the", "from", "seconds", "then", "ratio", "peak MB", "then"]]
    for row in parser.parse_args().rows:
        usual, make = ROWS[row]
        seconds, peaks = zip(*(cost(make(size)) for size in (usual, 10 * usual)), strict=True)
        times = [f"{each:.1f}" for each in (*seconds, seconds[1] / seconds[0])]
        lines.append([row, f"{usual:,}", *times, *(f"{each / 1e6:.0f}" for each in peaks)])
    print(table(lines))


if __name__ == "__main__":
    main()
