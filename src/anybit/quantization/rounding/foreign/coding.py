"""How other runtimes code a weight: `scale * level[code] + bias`, with a group's scale and bias."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.formats import BLOCK
from anybit.formats.codes import unpack_codes
from anybit.formats.spec import Parts

_SUPER_BLOCK = 256  # columns that share a unit


@dataclass(frozen=True)
class Coding:
    """Its parts each have a row for each of the matrix's:

    - `codes`: [rows, cols * bits / 8] uint8, a little-endian stream of bits;
    - `scales`, and perhaps `biases`: [rows, groups], in `dtype`, or int8 if they are `multiples`;
    - with `multiples`, `scales_unit` and perhaps `biases_unit`: [rows, cols / 256], in `dtype`.
    """

    levels: Sequence[int]  # rising, one for each code
    group_cols: int
    dtype: torch.dtype = torch.float16
    has_biases: bool = False
    flips: bool = False  # a scale may be negative
    multiples: range | None = None  # of a super-block's unit, that a scale or a bias may be
    first_code: int = 0  # the least that may be used

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def terms(self) -> tuple[str, ...]:
        return ("scales", "biases") if self.has_biases else ("scales",)

    @property
    def block_cols(self) -> int:
        """Of the least piece of a row that stands by itself."""
        return _SUPER_BLOCK if self.multiples else self.group_cols

    @property
    def block_bytes(self) -> int:
        multiples = len(self.multiples or [0]).bit_length() - 1
        term = self.dtype.itemsize + multiples * self.block_cols // self.group_cols // 8
        return self.block_cols * self.bits // 8 + len(self.terms) * term

    def as_float(self, values: Tensor) -> Tensor:
        """The nearest that can be stored, in fp32."""
        most = torch.finfo(self.dtype).max
        return values.clamp(-most, most).to(self.dtype).float()

    def levels_of(self, codes: Tensor) -> Tensor:
        if isinstance(self.levels, range):
            return codes.float().add_(self.levels[0])
        return torch.tensor(self.levels, dtype=torch.float32, device=codes.device)[codes.int()]

    def codes(self, parts: Parts) -> Tensor:
        """[rows, cols]."""
        packed = parts["codes"].unflatten(1, (-1, BLOCK * self.bits // 8))
        return unpack_codes(packed, self.bits)

    def term(self, parts: Parts, name: str) -> Tensor:
        """Each group's scale or bias: [rows, groups], fp32."""
        if not self.multiples:
            return parts[name].float()
        units = parts[f"{name}_unit"].float()
        multiples: Tensor = parts[name].unflatten(1, (units.shape[1], -1))
        return (multiples * units[..., None]).flatten(1)

    def decode(self, parts: Parts) -> Tensor:
        values: Tensor = self.levels_of(self.codes(parts)).unflatten(1, (-1, self.group_cols))
        values *= self.term(parts, "scales")[..., None]
        if self.has_biases:
            values += self.term(parts, "biases")[..., None]
        return values.flatten(1)
