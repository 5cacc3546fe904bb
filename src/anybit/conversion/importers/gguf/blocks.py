"""GGUF's types. Those with a scale for each 32 columns keep their codes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL, dequantize
from torch import Tensor

from anybit.conversion.matrices import Coded, Foreign, powers_of_two
from anybit.conversion.source import unsupported
from anybit.formats import BLOCK, FORMATS

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# Each block's codes, the scale of each 32 of them, and for some types what code 0 stands for.
_Decoded = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Of each `run` bytes: all their lowest fields, then all their next, and so on."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> at & 2**bits - 1 for at in range(0, 8, bits)], 2).flatten(1)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _k_terms(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums, of 6 bits each, in 12 bytes."""
    first, second, third = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], 1)
    minimums = torch.cat([second & 63, third >> 4 | second >> 6 << 4], 1)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


def _q5_k(blocks: Tensor) -> _Decoded:
    return _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, *_k_terms(blocks)


def _iq4_xs(blocks: Tensor) -> _Decoded:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _fields(blocks[:, 8:], 4, 16), _half(blocks, 0) * (scales.float() - 32)


@dataclass(frozen=True)
class _Kept:
    format: str
    decode: Callable[[Tensor], _Decoded]  # of [blocks, bytes]
    table: tuple[int, ...] | None = None


_KEPT = {
    "Q4_0": _Kept("int4", lambda b: (_fields(b[:, 2:], 4, 16), _half(b, 0))),
    "Q4_1": _Kept("int4", lambda b: (_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "Q5_0": _Kept("int5", lambda b: (_five_bits(b[:, 2:]), _half(b, 0))),
    "Q5_1": _Kept("int5", lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "Q8_0": _Kept("int8", lambda b: (b[:, 2:] ^ 128, _half(b, 0))),
    "Q4_K": _Kept("int4", lambda b: (_fields(b[:, 16:], 4, 32), *_k_terms(b))),
    "Q5_K": _Kept("int5", _q5_k),
    "IQ4_NL": _Kept("nf4", lambda b: (_fields(b[:, 2:], 4, 16), _half(b, 0)), IQ4_NL.kvalues),
    "IQ4_XS": _Kept("nf4", _iq4_xs, IQ4_NL.kvalues),
    "MXFP4": _Kept("mx4", lambda b: (_fields(b[:, 1:], 4, 16), powers_of_two(b[:, :1]))),
}


def read_matrix(key: str, kind: GGMLQuantizationType, data: Tensor, cols: int) -> Coded | Foreign:
    """data: [rows, bytes]."""
    block, size = GGML_QUANT_SIZES[kind]
    if not (kept := _KEPT.get(kind.name)):
        return Foreign(
            key=key,
            label=kind.name,
            size=(len(data), cols),
            bits=8 * size // block,
            read=lambda rows: read_values(kind, data[rows]),
        )
    codes, scales, *lowest = (
        each.view(len(data), -1) for each in _decoded(kept, data.view(-1, size))
    )
    centre = 2 ** (FORMATS[kept.format].bits - 1)
    return Coded(
        key=key,
        label=kind.name,
        format=kept.format,
        codes=codes,
        scales=scales,
        group_size=BLOCK,
        offsets=lowest[0] + centre * scales if lowest else None,
        table=None if kept.table is None else torch.tensor(kept.table, dtype=torch.float32),
    )


def _decoded(kept: _Kept, blocks: Tensor) -> list[Tensor]:
    """A few at a time, since Gemma 4's embeddings for its layers are billions of weights."""
    wholes = [each.new_empty(len(blocks), each.shape[1]) for each in kept.decode(blocks[:1])]
    step = 2**20 // blocks.shape[1]
    for first in range(0, len(blocks), step):
        for whole, some in zip(wholes, kept.decode(blocks[first : first + step]), strict=True):
            whole[first : first + step] = some
    return wholes


def read_values(kind: GGMLQuantizationType, data: Tensor) -> Tensor:
    if kind.name in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[kind.name])
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused later, by name
            return torch.from_numpy(dequantize(data.numpy(), kind))
    except NotImplementedError:
        raise unsupported(f"GGUF's type {kind.name}", "those that `gguf` dequantizes") from None
