"""MXFP4, as gpt-oss stores its experts."""

from collections.abc import Iterator

import torch

from anybit.conversion.matrices import Coded, Matrix, powers_of_two
from anybit.conversion.source import Entry, Tensors, unpack_stream, unsupported
from anybit.formats import BLOCK


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    for name in tensors.stems("_blocks", "_scales"):
        module, _, projection = name.rpartition(".")
        if projection not in ("gate_up_proj", "down_proj"):
            raise unsupported(f"MXFP4 in {name}", "the experts' gate_up_proj and down_proj")
        count, rows, blocks, _ = tensors.shape(f"{name}_blocks", 4)
        packed = tensors.take(
            f"{name}_blocks", torch.uint8, shape=(count, rows, blocks, BLOCK // 2)
        )
        exponents = tensors.take(f"{name}_scales", torch.uint8, shape=(count, rows, blocks))
        for expert in range(count):
            yield Coded(
                key=f"{module}.{expert}.{projection}.weight",
                label="MXFP4",
                format="mx4",
                codes=unpack_stream(packed[expert], 4, blocks * BLOCK),
                scales=powers_of_two(exponents[expert]),
                group_size=BLOCK,
            )
