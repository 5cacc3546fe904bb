"""Packs codes into a little-endian stream of bits, in plain torch."""

import math

import torch
from torch import Tensor

from anybit.formats import BLOCK


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """[rows, blocks * 32] to [rows, blocks, 4 * bits] bytes."""
    return _regroup(codes, bits, 8).view(len(codes), -1, BLOCK * bits // 8)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """[rows, blocks, 4 * bits] bytes to [rows, blocks * 32]."""
    return _regroup(packed.flatten(1), 8, bits)


def _regroup(fields: Tensor, width: int, new_width: int) -> Tensor:
    word_bits = math.lcm(width, new_width)
    dtype = torch.uint8 if word_bits == 8 else torch.int64
    columns = fields.unflatten(1, (-1, word_bits // width)).to(dtype).unbind(-1)
    words = torch.zeros_like(columns[0])
    for index, column in enumerate(columns):
        words |= column << index * width
    pieces = [words >> shift & 2**new_width - 1 for shift in range(0, word_bits, new_width)]
    return torch.stack(pieces, -1).flatten(1).to(torch.uint8)
