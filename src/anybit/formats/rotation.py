"""The rotation that spreads each column over all the others, so that weights look Gaussian.

A width is an odd number times a power of two. The rotation is the Kronecker product of a cosine
transform (DCT-IV) of the first size and Sylvester's Hadamard matrix of the second. It is
orthonormal and symmetric, and so its own inverse.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LARGEST_FACTOR_BITS = 6  # a Hadamard matrix is itself a Kronecker product of smaller ones


def rotate(x: Tensor, dim: int = -1) -> Tensor:
    """In x's dtype."""
    width, inner = x.shape[dim], math.prod(x.shape[dim:][1:])
    y = x
    with torch.autocast(x.device.type, enabled=False):
        for factor in (torch.from_numpy(each).to(x) for each in _factors(width)):
            size = len(factor)
            y = factor @ y.reshape(-1, size, inner) if inner > 1 else y.reshape(-1, size) @ factor
            inner *= size
    return y.view(x.shape)


@lru_cache(maxsize=16)
def _factors(width: int) -> list[NDArray[np.float64]]:
    """From the one that mixes neighbours, outwards."""
    bits = (width & -width).bit_length() - 1
    count = max(1, -(-bits // _LARGEST_FACTOR_BITS))
    factors = [_hadamard((bits + each) // count) for each in reversed(range(count))]
    factors[0] *= 2 ** (-bits / 2)
    return [*factors, _cosines(odd)] if (odd := width >> bits) > 1 else factors


def _hadamard(bits: int) -> NDArray[np.float64]:
    digits = np.arange(2**bits)[:, None] >> np.arange(bits) & 1
    signs: NDArray[np.float64] = (-1.0) ** (digits @ digits.T)
    return signs


def _cosines(size: int) -> NDArray[np.float64]:
    places = np.arange(size) + 0.5
    cosines: NDArray[np.float64] = np.cos(np.pi / size * np.outer(places, places))
    return cosines * math.sqrt(2 / size)
