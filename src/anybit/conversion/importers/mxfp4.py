"""MXFP4, as gpt-oss stores its experts."""

from collections.abc import Iterator
from itertools import product

import torch

from anybit.conversion.matrices import Coded, Matrix, powers_of_two
from anybit.conversion.source import Entry, Tensors, unpack_stream, unsupported
from anybit.formats import BLOCK

# Each projection's rows in a fused tensor.
_ROWS = {
    "gate_up_proj": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
    "down_proj": {"down_proj": slice(None)},
}


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    for name in tensors.stems("_blocks", "_scales"):
        module, _, projection = name.rpartition(".")
        if projection not in _ROWS:
            raise unsupported(f"MXFP4 in {name}", "the experts' gate_up_proj and down_proj")
        count, rows, blocks, _ = tensors.shape(f"{name}_blocks", 4)
        packed = tensors.take(
            f"{name}_blocks", torch.uint8, shape=(count, rows, blocks, BLOCK // 2)
        )
        exponents = tensors.take(f"{name}_scales", torch.uint8, shape=(count, rows, blocks))
        for expert, (layer, own) in product(range(count), _ROWS[projection].items()):
            yield Coded(
                key=f"{module}.{expert}.{layer}.weight",
                label="MXFP4",
                format="mx4",
                codes=unpack_stream(packed[expert, own], 4, blocks * BLOCK),
                scales=powers_of_two(exponents[expert, own]),
                group_size=BLOCK,
            )
