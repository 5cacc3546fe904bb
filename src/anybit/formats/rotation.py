"""The rotation that spreads each column over all the others, so that weights look Gaussian.

A width is an odd number times a power of two. The rotation is the Kronecker product of a cosine
transform (DCT-IV) of the first size and Sylvester's Hadamard matrix of the second. It is
orthonormal and symmetric, and so its own inverse.
"""

import math

import torch
from torch import Tensor

_LARGEST_FACTOR_BITS = 6  # a Hadamard matrix is itself a Kronecker product of smaller ones


def rotate(x: Tensor) -> Tensor:
    """Along the last dimension, in x's dtype."""
    width = x.shape[-1]
    bits = (width & -width).bit_length() - 1
    count = max(1, -(-bits // _LARGEST_FACTOR_BITS))
    first, *others = (_hadamard((bits + each) // count) for each in reversed(range(count)))
    if (odd := width >> bits) > 1:
        others.append(_cosines(odd))
    with torch.autocast(x.device.type, enabled=False):
        y, inner = x.reshape(-1, len(first)) @ (first * 2 ** (-bits / 2)).to(x), len(first)
        for factor in others:
            y = factor.to(x) @ y.view(-1, len(factor), inner)
            inner *= len(factor)
    return y.view(x.shape)


def _hadamard(bits: int) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    for _ in range(bits):
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix


def _cosines(size: int) -> Tensor:
    places = torch.arange(size, dtype=torch.float64, device="cpu") + 0.5
    return torch.cos(math.pi / size * places[:, None] * places) * math.sqrt(2 / size)
