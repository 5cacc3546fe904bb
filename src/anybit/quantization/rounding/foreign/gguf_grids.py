"""GGUF's types as grids, and their blocks as ggml lays them out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from anybit.formats.spec import Parts
from anybit.quantization.budget.choices import Choice
from anybit.quantization.rounding.foreign.coded_grid import CodedGrid
from anybit.quantization.rounding.foreign.coding import Coding

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_PACKED_AT_ONCE = 2**22  # bytes of codes


@dataclass(frozen=True)
class _Blocks:
    """Each is [blocks, bytes], and is empty where a type lacks it."""

    codes: Tensor  # a byte each
    d: Tensor  # the float of the scales
    m: Tensor  # the float of the biases
    scales: Tensor  # multiples
    mins: Tensor


def _fields(values: Tensor, bits: int, run: int) -> Tensor:
    """Their low bits. Of each `run` bytes, all the lowest fields fill first, then all the next."""
    fields = (values & 2**bits - 1).unflatten(1, (-1, 8 // bits, run))
    packed: Tensor = fields[:, :, 0].clone()
    for at in range(1, 8 // bits):
        packed |= fields[:, :, at] << at * bits
    return packed.flatten(1)


def _four_bits(b: _Blocks) -> list[Tensor]:
    return [b.d, b.m, _fields(b.codes, 4, 16)]


def _five_bits(b: _Blocks) -> list[Tensor]:
    return [b.d, b.m, _fields(b.codes >> 4, 1, 1), _fields(b.codes, 4, 16)]


def _q2_k(b: _Blocks) -> list[Tensor]:
    return [b.scales | b.mins << 4, _fields(b.codes, 2, 32), b.d, b.m]


def _q3_k(b: _Blocks) -> list[Tensor]:
    scales = b.scales + 32
    codes = _fields(b.codes >> 2, 1, 32), _fields(b.codes, 2, 32)
    return [*codes, _fields(scales, 4, 8), _fields(scales >> 4, 2, 4), b.d]


def _k_terms(b: _Blocks) -> list[Tensor]:
    """Eight scales and eight minimums, of 6 bits each, in 12 bytes."""
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (b.scales, b.mins)]
    return [b.d, b.m, *firsts, b.scales[:, 4:] & 15 | b.mins[:, 4:] << 4]


def _q4_k(b: _Blocks) -> list[Tensor]:
    return [*_k_terms(b), _fields(b.codes, 4, 32)]


def _q5_k(b: _Blocks) -> list[Tensor]:
    return [*_k_terms(b), _fields(b.codes >> 4, 1, 32), _fields(b.codes, 4, 32)]


def _q6_k(b: _Blocks) -> list[Tensor]:
    return [_fields(b.codes, 4, 64), _fields(b.codes >> 4, 2, 32), b.scales, b.d]


def _iq4_xs(b: _Blocks) -> list[Tensor]:
    scales = b.scales + 32
    return [b.d, _fields(scales >> 4, 2, 1), _fields(scales, 4, 1), _fields(b.codes, 4, 16)]


def _q8_0(b: _Blocks) -> list[Tensor]:
    return [b.d, b.codes ^ 128]


_TYPES: Mapping[str, tuple[Coding, Callable[[_Blocks], list[Tensor]]]] = {
    "Q2_K": (Coding(range(4), 16, has_biases=True, multiples=range(16)), _q2_k),
    "Q3_K": (Coding(range(-4, 4), 16, flips=True, multiples=range(-32, 32)), _q3_k),
    "IQ4_XS": (Coding(_IQ4_LEVELS, 32, flips=True, multiples=range(-32, 32)), _iq4_xs),
    "Q4_K": (Coding(range(16), 32, has_biases=True, multiples=range(64)), _q4_k),
    "IQ4_NL": (Coding(_IQ4_LEVELS, 32, flips=True), _four_bits),
    "Q4_0": (Coding(range(-8, 8), 32, flips=True), _four_bits),
    "Q4_1": (Coding(range(16), 32, has_biases=True), _four_bits),
    "Q5_K": (Coding(range(32), 32, has_biases=True, multiples=range(64)), _q5_k),
    "Q5_0": (Coding(range(-16, 16), 32, flips=True), _five_bits),
    "Q5_1": (Coding(range(32), 32, has_biases=True), _five_bits),
    "Q6_K": (Coding(range(-32, 32), 16, flips=True, multiples=range(-128, 128)), _q6_k),
    # ggml never writes -128, so a kernel may negate a code in a byte.
    "Q8_0": (Coding(range(-128, 128), 32, first_code=1), _q8_0),
}


@dataclass(frozen=True)
class GgufGrid(CodedGrid):
    name: str  # ggml's

    @property
    def coding(self) -> Coding:
        return _TYPES[self.name][0]

    def blocks(self, parts: Parts) -> Tensor:
        """[rows, bytes of a row] uint8, on the parts' device."""
        rows, width = parts["codes"].shape
        size = self.stored_bytes((1, 8 * width // self.bits))
        assert size is not None
        blocks, step = parts["codes"].new_empty(rows, size), max(1, _PACKED_AT_ONCE // width)
        for some in (slice(row, row + step) for row in range(0, rows, step)):
            own = self._split({name: each[some] for name, each in parts.items()})
            blocks[some] = torch.cat(_TYPES[self.name][1](own), 1).view(-1, size)
        return blocks

    def _split(self, parts: dict[str, Tensor]) -> _Blocks:
        codes = self.coding.codes(parts).reshape(-1, self.coding.block_cols)
        names = ["scales", "biases", "", ""]
        if self.coding.multiples:
            names = ["scales_unit", "biases_unit", "scales", "biases"]
            if self.coding.has_biases:
                parts["biases_unit"] = -parts["biases_unit"]  # ggml subtracts a minimum
        found = (
            parts[name].contiguous().view(torch.uint8).view(len(codes), -1)
            if name in parts
            else codes[:, :0]
            for name in names
        )
        return _Blocks(codes, *found)


GGUF_GRIDS: Mapping[str, GgufGrid] = MappingProxyType({name: GgufGrid(name) for name in _TYPES})


def _like(name: str, other: str, ratio: float) -> Choice:
    return Choice(GGUF_GRIDS[name], GGUF_GRIDS[other], ratio)


# On real layers each ratio varies by 1%, or by 5 to 10% if it is to Q5_0. Those that are measured
# come in order of their groups' size, so that they share a factored Hessian.
GGUF_CHOICES: Sequence[Choice] = (
    Choice(GGUF_GRIDS["Q2_K"]),
    Choice(GGUF_GRIDS["Q3_K"]),
    _like("IQ4_XS", "IQ4_NL", 1.028),
    Choice(GGUF_GRIDS["IQ4_NL"]),
    _like("Q4_0", "Q5_0", 4.03),
    _like("Q4_K", "Q5_1", 4.48),
    _like("Q4_1", "Q5_1", 4.34),
    Choice(GGUF_GRIDS["Q5_0"]),
    _like("Q5_K", "Q5_1", 1.08),
    Choice(GGUF_GRIDS["Q5_1"]),
    _like("Q6_K", "Q5_0", 0.161),
    _like("Q8_0", "Q5_0", 0.0127),
)
