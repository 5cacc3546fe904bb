"""A matrix in GPU memory.

Codes are cut into at most two planes of 4, 2 or 1 bits (6 = 4 + 2), each [rows, blocks, bits] words
of 32 bits. So at every width a block of 32 columns is one aligned load from each plane, a warp
reads one contiguous run, and no code straddles a word. Column 8 * w + n of a block lies in nibble
n: of word w in a plane of 4 bits, and else in a field of a word that several w share.

A learned table holds its entries plus 64. Their top bit is then clear, which `decode` relies on.
The other parts are as on disk.

A trellis's words each hold one bit of a block's codes, from the lowest: first the path, and last
the sign. The bits between count from zero outwards. To the products it is a matrix of levels, whose
`cols` are the rotated ones. `col_unit` moves its size from the columns' scales to the rows'.
"""

import math
from dataclasses import dataclass, fields
from functools import lru_cache, reduce

import torch
from torch import Tensor

from anybit.backends.triton import launch
from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes, unpack_codes
from anybit.formats.spec import Parts, Spec

_PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (4, 4)}
_ALIGNMENT = 128
_TABLE_BIAS = 64


@dataclass(frozen=True)
class Layout:
    """All that a kernel knows of a matrix when it is compiled. Places are in bytes."""

    rows: int
    cols: int
    blocks: int
    groups: int
    group_blocks: int
    bits: int
    low_bits: int
    high_bits: int
    table: str
    scale: str
    offsets: bool
    huge: bool  # past the reach of 32-bit offsets
    permute: str  # the byte shuffle that looks up a table: NVIDIA's "prmt" or AMD's "perm"
    native: bool  # whether the GPU has that instruction, or it is spelled out in shifts
    bias: float  # what `decode.entry` adds to each entry
    magnitudes: tuple[int, ...]  # of a trellis's levels, halved and rounded down
    at_high: int
    at_scales: int
    at_row_scales: int
    at_table: int
    at_offsets: int
    at_row_offsets: int
    at_col_scales: int
    at_col_unit: int
    at_unit: int


@lru_cache(maxsize=4096)
def _sections(spec: Spec) -> dict[str, tuple[slice, tuple[int, ...], torch.dtype]]:
    low, high = _PLANES[spec.kind.bits]
    shapes = {
        "low": ((spec.rows, spec.blocks, 4 * low), torch.uint8),
        "high": ((spec.rows, spec.blocks, 4 * high), torch.uint8),
        **{name: part for name, part in spec.parts.items() if name != "codes"},
        **({"col_unit": ((1,), torch.float32)} if spec.kind.table == "trellis" else {}),
        "unit": ((1,), torch.float32),
    }
    sections, start = {}, 0
    for name, (shape, dtype) in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        sections[name] = slice(start, start + size), shape, dtype
        start += -(-size // _ALIGNMENT) * _ALIGNMENT
    return sections


@lru_cache(maxsize=4096)
def layout_of(spec: Spec, vendor: str) -> Layout:
    kind, sections = spec.kind, _sections(spec)
    permute = "prmt" if vendor == "cuda" else "perm"
    biases = {"learned": _TABLE_BIAS + 128, "even": 0}
    if permute == "perm":
        biases = {"learned": _TABLE_BIAS, "even": 2 ** (kind.bits - 1)}
    names = [each.name[3:] for each in fields(Layout) if each.name.startswith("at_")]
    is_trellis = kind.table == "trellis"
    return Layout(
        spec.rows,
        spec.blocks * BLOCK if is_trellis else spec.cols,
        spec.blocks,
        spec.groups,
        spec.group_cols // BLOCK,
        kind.bits,
        *_PLANES[kind.bits],
        kind.table,
        kind.scale,
        spec.offsets,
        packed_bytes(spec) >= 2**31,
        permute,
        vendor in ("cuda", "hip") and not launch.INTERPRETED,
        float(biases.get(kind.table, 0)),
        tuple(int(each) // 2 for each in kind.entries if is_trellis and each > 0),
        *(sections[name][0].start if name in sections else 0 for name in names),
    )


def packed_bytes(spec: Spec) -> int:
    return _sections(spec)["unit"][0].stop


def _views(spec: Spec, packed: Tensor) -> dict[str, Tensor]:
    return {
        name: packed[span].view(dtype).view(shape)
        for name, (span, shape, dtype) in _sections(spec).items()
    }


def _planes(spec: Spec) -> list[tuple[str, int, int]]:
    """The name, the width and the lowest bit of each."""
    low, high = _PLANES[spec.kind.bits]
    return [("low", low, 0), ("high", high, low)][: 1 + bool(high)]


def pack(spec: Spec, parts: Parts) -> Tensor:
    packed = parts["codes"].new_zeros(packed_bytes(spec))
    views = _views(spec, packed)
    for name in spec.parts.keys() - {"codes"}:
        views[name].copy_(parts[name])
    if spec.kind.table == "learned":
        views["table"] += _TABLE_BIAS
    if spec.kind.table == "trellis":
        views["col_unit"].copy_(_col_unit(parts["col_scales"]))
    views["unit"].copy_(_unit(spec, parts))
    for some in spec.row_chunks(2**24):
        codes = _folded(spec, unpack_codes(parts["codes"][some], spec.kind.bits))
        for name, bits, shift in _planes(spec):
            views[name][some] = _to_plane(spec, codes >> shift & 2**bits - 1, bits)
    return packed


def unpack(spec: Spec, packed: Tensor) -> dict[str, Tensor]:
    parts, views = spec.empty_parts(packed.device), _views(spec, packed)
    for name in spec.parts.keys() - {"codes"}:
        parts[name].copy_(views[name])
    if spec.kind.table == "learned":
        parts["table"] -= _TABLE_BIAS
    for some in spec.row_chunks(2**24):
        codes = packed.new_zeros(some.stop - some.start, spec.blocks * BLOCK)
        for name, bits, shift in _planes(spec):
            codes |= _from_plane(spec, views[name][some], bits) << shift
        parts["codes"][some] = pack_codes(_folded(spec, codes), spec.kind.bits)
    return parts


def _folded(spec: Spec, codes: Tensor) -> Tensor:
    """Inverts the middle bits of a trellis's negative codes, and so is its own inverse."""
    half: int = 2 ** (spec.kind.bits - 1)
    return codes.where(codes >= half, codes ^ half - 2) if spec.kind.table == "trellis" else codes


def _to_plane(spec: Spec, values: Tensor, bits: int) -> Tensor:
    """[rows, blocks * 32] to [rows, blocks, 4 * bits]."""
    if spec.kind.table == "trellis":
        return torch.cat([pack_codes(values >> bit & 1, 1) for bit in range(bits)], 2)
    return pack_codes(values.unflatten(1, (-1, 4 // bits, 8)).transpose(2, 3).flatten(1), bits)


def _from_plane(spec: Spec, plane: Tensor, bits: int) -> Tensor:
    if spec.kind.table == "trellis":
        words = enumerate(plane.split(4, 2))
        return reduce(torch.bitwise_or, (unpack_codes(each, 1) << bit for bit, each in words))
    return unpack_codes(plane, bits).unflatten(1, (-1, 8, 4 // bits)).transpose(2, 3).flatten(1)


def _power_of_two(size: Tensor, doublings: int) -> Tensor:
    """The one at or below `size`, doubled so often. Its inverse is a normal number too."""
    return (((size.view(torch.int32) >> 23) + doublings).clamp(1, 253) << 23).view(torch.float32)


def _col_unit(col_scales: Tensor) -> Tensor:
    """In which their root mean square is 1/8 to 1/4, so that rotated inputs fit fp16."""
    largest = _power_of_two(col_scales.abs().max().float(), 0)
    return _power_of_two((col_scales.float() / largest).square().mean().sqrt() * largest, 3)


def _unit(spec: Spec, parts: Parts) -> Tensor:
    """A power of two in which every weight is below 2^15, so that tiles can be held in fp16."""

    def largest(name: str) -> Tensor:
        is_zero_point = name == "offsets" and spec.float16_scales
        values = parts[name].float() * parts["scales"] if is_zero_point else parts[name]
        least, most = values.amin(1).float(), values.amax(1).float()
        return (torch.maximum(-least, most) * parts[f"row_{name}"].abs()).max()

    if spec.kind.table == "trellis":
        bound = parts["row_scales"].abs().max().float() * _col_unit(parts["col_scales"])
        return _power_of_two(bound * spec.kind.entries[-1], -14)
    if spec.kind.scale == "exponent":
        bound = (parts["scales"].max().int() << 23).view(torch.float32)
    else:
        bound = largest("scales")
    even = spec.kind.table == "even"
    bound = bound * (2 ** (spec.kind.bits - 1) if even else parts["table"].float().abs().max())
    if spec.offsets:
        bound = bound + largest("offsets")
    return _power_of_two(bound, -14)
