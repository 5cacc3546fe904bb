"""The evenly spaced grids of MLX and of compressed-tensors, with a float scale for each group."""

from dataclasses import dataclass

import torch

from anybit.quantization.budget.choices import Choice
from anybit.quantization.rounding.foreign.coded_grid import CodedGrid
from anybit.quantization.rounding.foreign.coding import Coding

MLX_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class AffineGrid(CodedGrid):
    """MLX's: `scale * code + bias`."""

    code_bits: int
    group_size: int
    scale_dtype: torch.dtype

    @property
    def coding(self) -> Coding:
        return Coding(range(2**self.code_bits), self.group_size, self.scale_dtype, has_biases=True)


@dataclass(frozen=True)
class SymmetricGrid(CodedGrid):
    """That of compressed-tensors: `scale * (code - 2^(bits - 1))`.

    No scale is negative, since vLLM's Marlin reads them as unsigned when its inputs are int8.
    """

    code_bits: int
    group_size: int
    scale_dtype: torch.dtype

    @property
    def coding(self) -> Coding:
        half = 2 ** (self.code_bits - 1)
        return Coding(range(-half, half), self.group_size, self.scale_dtype)


def mlx_choices(scale_dtype: torch.dtype) -> tuple[Choice, ...]:
    choices = []
    for size in GROUP_SIZES:
        grids = {bits: AffineGrid(bits, size, scale_dtype) for bits in MLX_BITS}
        choices += [Choice(grids[bits]) for bits in (2, 3, 4)]
        choices += [
            Choice(grids[bits], like=grids[4], ratio=(15 / (2**bits - 1)) ** 2)
            for bits in (5, 6, 8)
        ]
    return tuple(choices)
