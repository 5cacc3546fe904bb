"""Times quantized layers on a GPU beside fp16 `torch.matmul`: `python benchmarks/gpu.py`.

Each contestant's calls are captured in one graph, so that Python's time is left out, and go through
enough copies of the weight that none stays in the L2 cache. They take turns in every round.
"""

import argparse
import statistics
import sys
from functools import partial

import torch

import anybit
from anybit.backends import backend_for
from anybit.cli.reports import table

TARGET = 3  # times fp16, for one token at 8192 by 8192 in any4


def captured(layers, x):
    """A function that calls each layer once."""
    from anybit.backends.triton.capture import recorder_for

    def step():
        return [layer(x) for layer in layers][-1]

    step()
    recorder = recorder_for(x.device)
    return recorder.record(step) if recorder else step


def race(accelerator, weight, quantized, tokens, rotation_bytes, rounds):
    """Seconds for each call: ours, then fp16's."""
    x = torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)
    expected = x.float() @ quantized.dequantize(torch.float32).T
    if not (anybit.linear(x, quantized) - expected).norm() < 2e-3 * expected.norm():
        sys.exit("The kernel's result is wrong, so it was not timed. Run `pytest -m gpu`.")

    def copies(tensor):
        return [tensor.clone() for _ in range(min(256, -(-rotation_bytes // tensor.nbytes)))]

    contestants = (
        [partial(anybit.linear, weight=each) for each in copies(quantized)],
        [partial(torch.matmul, other=each.T) for each in copies(weight)],
    )
    steps = [(captured(layers, x), len(layers)) for layers in contestants]

    def seconds(step, calls):
        step()  # keeps the GPU busy while the timed calls are queued
        return accelerator.time(lambda: [step() for _ in range(rounds)]) / (rounds * calls)

    times = [[seconds(*each) for each in steps] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--formats", nargs="+", default=["any4", "any3", "any2", "int4", "int8", "nf4"]
    )
    parser.add_argument(
        "--shape", nargs=2, type=int, default=[8192, 8192], metavar=("ROWS", "COLS")
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 512])
    parser.add_argument("--rotation-bytes", type=int, default=2**30)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    accelerator = anybit.get_accelerator()
    device = accelerator.device
    if set(backend_for(device).names.values()) != {"triton"}:
        sys.exit(f"This needs a GPU with Triton. {accelerator.reason} Run `anybit doctor`.")
    print(f"{accelerator.reason} torch {torch.__version__}")
    accelerator.manual_seed(0)
    rows, cols = arguments.shape
    weight = (torch.randn(rows, cols, device=device) / cols**0.5).half()
    lines, verdict = (
        [["format", "tokens", "microseconds", "GB/s", "TFLOP/s", "fp16 GB/s", "vs fp16"]],
        "",
    )
    for format in arguments.formats:
        quantized = anybit.quantize_tensor(weight, format)
        for tokens in arguments.tokens:
            ours, theirs = race(
                accelerator, weight, quantized, tokens, arguments.rotation_bytes, arguments.rounds
            )
            rates = quantized.nbytes / ours / 1e9, 2e-12 * tokens * rows * cols / ours
            figures = (ours * 1e6, *rates, weight.nbytes / theirs / 1e9)
            lines.append(
                [
                    format,
                    str(tokens),
                    *(f"{each:,.1f}" for each in figures),
                    f"{theirs / ours:.2f}x",
                ]
            )
            if (format, tokens, rows, cols) == ("any4", 1, 8192, 8192):
                met = "met" if theirs / ours >= TARGET else "missed"
                verdict = f"\nThe target of {TARGET}x for one token in any4 is {met}."
    print(table(lines) + verdict)


if __name__ == "__main__":
    main()
