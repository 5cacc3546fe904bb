"""GPTQ, as AutoGPTQ, GPTQModel, Optimum and AutoRound write it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from anybit.conversion.matrices import Coded, Matrix, zero_point_offsets
from anybit.conversion.source import (
    FLOATS,
    Entry,
    Tensors,
    group_count,
    group_order,
    read_group_size,
    unpack_stream,
    unsupported,
    word_count,
)

_BITS = (2, 3, 4, 8)
_KNOWN = "the formats gptq and gptq_v2, of 2, 3, 4 or 8 bits in int32"


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    layout = str(entry.get("checkpoint_format") or entry.get("format") or "gptq").lower()
    if entry.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the format {layout!r}", _KNOWN)
    if type(entry.get("bits")) is not int or entry["bits"] not in _BITS:
        raise unsupported(f"GPTQ with bits = {entry.get('bits')!r}", _KNOWN)
    if entry.get("pack_dtype") not in (None, "int32", "torch.int32"):
        raise unsupported(f"GPTQ with pack_dtype = {entry['pack_dtype']!r}", _KNOWN)
    meta = entry["meta"] if isinstance(entry.get("meta"), dict) else {}
    for name in ("adapter", "rotation"):
        if entry.get(name) or meta.get(name):
            raise unsupported(f"GPTQ with its {name} option", "GPTQ without it")
    borrows = "gptqmodel" in str(meta.get("quantizer")).lower()
    for layer in tensors.stems(".qweight", ".qzeros", ".g_idx"):
        yield _layer(entry, tensors, layer, layout == "gptq", borrows)


def _layer(entry: Entry, tensors: Tensors, layer: str, is_v1: bool, borrows: bool) -> Coded:
    words, rows = tensors.shape(f"{layer}.qweight", 2)
    bits, order = entry["bits"], None
    if (key := f"{layer}.g_idx") in tensors.left:
        [cols], [groups, _] = tensors.shape(key, 1), tensors.shape(f"{layer}.scales", 2)
        group_size: int | None
        group_size, order = group_order(key, tensors.take(key, torch.int32, torch.int64), groups)
        if groups == 1 and group_size != entry.get("group_size"):
            group_size = None
        if entry.get("dynamic"):  # which gives some layers other bits
            bits = next((each for each in _BITS if word_count(cols, each) == words), bits)
    else:
        cols, group_size = words * 32 // bits, read_group_size(entry.get("group_size", -1))
        groups = group_count(cols, group_size)
    packed = tensors.take(f"{layer}.qweight", torch.int32, shape=(word_count(cols, bits), rows))
    codes = unpack_stream(packed.T, bits, cols)
    scales = tensors.take(f"{layer}.scales", *FLOATS, shape=(groups, rows)).T.float()
    zeros = tensors.take(f"{layer}.qzeros", torch.int32, shape=(groups, word_count(rows, bits)))
    zeros = _plus_one(zeros, bits, rows, borrows) if is_v1 else unpack_stream(zeros, bits, rows)
    is_symmetric = entry.get("sym", True) and (zeros == 2 ** (bits - 1)).all()
    return Coded(
        key=f"{layer}.weight",
        label=f"GPTQ, {bits} bits",
        format=f"int{bits}",
        codes=codes if order is None else codes[:, order],
        scales=scales,
        group_size=group_size,
        offsets=None if is_symmetric else zero_point_offsets(scales, zeros.T, bits),
        order=order,
    )


def _plus_one(words: Tensor, bits: int, count: int, borrows: bool) -> Tensor:
    """Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so there a
    zero point of 0 has borrowed from its neighbour."""
    if borrows and 32 % bits == 0:
        return unpack_stream(words + (2**32 - 1) // (2**bits - 1), bits, count)
    return (unpack_stream(words, bits, count) + 1).bitwise_and(2**bits - 1)
