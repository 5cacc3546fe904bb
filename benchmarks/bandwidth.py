"""One token's share of read bandwidth at 2, 3 and 4 bits, on SmolLM2-1.7B's layer shapes.

Each is timed through `anybit.linear`, and as the bare call of the kernel, which is nearer to what
the engine pays. Run it with nothing else running.
"""

import torch
from torch import Tensor

from anybit.backends.cpu import _native, kernels
from anybit.backends.cpu.isa import instruction_set
from anybit.backends.cpu.memory import allocate
from anybit.backends.cpu.threads import limit_torch_threads, thread_count
from anybit.cli.reports import table
from anybit.formats import Scheme
from anybit.measure import layers
from anybit.tensor.quantized import quantize_as

ROUNDS = 31


def bare_kernel(weight: Tensor, scheme: Scheme, x: Tensor) -> layers.Contestant:
    quantized, y = quantize_as(weight, scheme, None, "The weight"), torch.empty(len(weight))
    spec, parts, isa = quantized._spec, quantized._parts(), instruction_set()
    rest = x.data_ptr(), 0, y.data_ptr(), 1, False, thread_count()

    def new_layer():
        packed = kernels.pack(spec, parts)
        arguments = isa, *kernels._matrix(spec, packed), *rest
        return lambda _, alive=(packed, y): _native.linear(*arguments)

    return layers.Contestant(new_layer, quantized.nbytes)


@torch.no_grad()
def main() -> None:
    limit_torch_threads()
    memory = allocate(layers._ROTATION_BYTES).fill_(1)
    lines = [["format", "shape", "anybit.linear", "microseconds", "kernel", "microseconds"]]
    for name in ("any4", "any3", "any2"):
        scheme = Scheme(name, 32, offsets=False)
        for rows, cols in layers.DEFAULT_SHAPES:
            weight, x, line = torch.randn(rows, cols), torch.randn(1, cols), []
            for each in (layers._ours(weight, scheme, "int8"), bare_kernel(weight, scheme, x)):
                speed = layers._race({"anybit": layers._Rotation(each)}, memory, x, rows, ROUNDS)
                line += f"{speed.share_of_read_bandwidth:.0%}", f"{speed.microseconds:.0f}"
            lines.append([name, f"{rows}x{cols}", *line])
    print(f"{instruction_set().name}, threads: {thread_count()}\n{table(lines)}")


if __name__ == "__main__":
    main()
