"""AWQ in the GEMM layout, as AutoAWQ writes it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from anybit.conversion.matrices import Coded, Matrix, zero_point_offsets
from anybit.conversion.source import (
    FLOATS,
    Entry,
    Tensors,
    group_count,
    read_group_size,
    unpack_stream,
    unsupported,
)

_KNOWN = "AWQ's version gemm, of 4 bits"


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    for name in ("version", "format", "checkpoint_format"):
        if str(entry.get(name) or "gemm").lower() != "gemm":
            raise unsupported(f"AWQ with {name} = {entry[name]!r}", _KNOWN)
    if entry.get("backend") == "llm-awq":
        raise unsupported("AWQ with backend = 'llm-awq'", _KNOWN)
    if (bits := entry.get("bits", entry.get("w_bit", 4))) != 4:
        raise unsupported(f"AWQ with bits = {bits!r}", _KNOWN)
    group_size = read_group_size(entry.get("group_size", entry.get("q_group_size", 128)))
    for layer in tensors.stems(".qweight", ".qzeros"):
        cols, words = tensors.shape(f"{layer}.qweight", 2)
        groups = group_count(cols, group_size)
        scales = tensors.take(f"{layer}.scales", *FLOATS, shape=(groups, 8 * words)).T.float()
        zeros = _unpack(tensors.take(f"{layer}.qzeros", torch.int32, shape=(groups, words)))
        yield Coded(
            key=f"{layer}.weight",
            label="AWQ",
            format="int4",
            codes=_unpack(tensors.take(f"{layer}.qweight", torch.int32)),
            scales=scales,
            group_size=group_size,
            offsets=zero_point_offsets(scales, zeros, 4),
        )
    # In some architectures, AWQ puts a module that divides by these after the activation.
    for module in tensors.stems(".scales"):
        if not (tensors.take(f"{module}.scales", *FLOATS) == 1).all():
            raise unsupported(f"AWQ's scaled activation {module}", "AWQ models without one")


def _unpack(words: Tensor) -> Tensor:
    """[n, rows / 8] to [rows, n]. A word holds its four even rows, and then its four odd ones."""
    nibbles = unpack_stream(words, 4, 8 * words.shape[1]).view(len(words), -1, 2, 4)
    return nibbles.transpose(2, 3).flatten(1).T.contiguous()
