"""The scales and biases that a group tries, all of which can be stored.

Coarse codes gain by clipping. Fine ones gain by luck: each scale gives the few columns that matter
other errors, so it pays to try some that are a tenth larger than the values need.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from anybit.quantization.rounding.foreign.coding import Coding

Terms = dict[str, Tensor]  # "scales", and perhaps "biases"

_GOLDEN = 0.618034


@dataclass(frozen=True)
class _Pattern:
    """Where the candidates lie, in a window of scales and one of biases."""

    least: float  # of the scale that just covers the values
    stride: float  # likewise
    last: int  # strides from the least scale to the largest
    strides: Tensor  # [signs, candidates]
    phases: int  # how many biases each scale is tried with
    shifts: Tensor  # [candidates], from -1/2 to 1/2


def choose_units(coding: Coding, weights: Tensor) -> Terms:
    """Each [rows, super-blocks]. They come before the search, so a guess has to do; one from a
    plain fit gains under 0.5%."""
    assert coding.multiples
    groups = weights.view(
        len(weights), -1, coding.block_cols // coding.group_cols, coding.group_cols
    )
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True)
    largest = {"scales": _spans(coding, low, high.clamp_(min=0)).amin(-1).amax(-1)}
    headroom = 1.12
    if coding.has_biases:
        largest["biases"], headroom = low.amin((-2, -1)), 0.95 if coding.bits == 2 else 1.05
    return {
        name: coding.as_float(_past_underflow(coding, each * (headroom / coding.multiples[-1])))
        for name, each in largest.items()
    }


def candidates(coding: Coding, values: Tensor, units: Terms) -> Terms:
    """values: [rows, group's cols]; units: [rows, 1], if the coding has them.

    Returns each term as [rows, candidates].
    """
    pattern = _pattern(coding, values.device)
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    if "biases" in units:  # which are never positive
        low, high = low.clamp_(max=0), high.clamp_(min=0)
    spans = _spans(coding, low, high)
    if coding.multiples:
        scales = _whole_scales(coding.multiples, pattern, spans, units["scales"])
    else:
        stretches = pattern.strides.mul(pattern.stride).add_(pattern.least)
        stretches[1:].neg_()
        scales = coding.as_float(_past_underflow(coding, spans)[..., None] * stretches).flatten(1)
    if not coding.has_biases:
        return {"scales": scales}
    centred = torch.add((low + high) / 2, scales, alpha=-coding.levels[-1] / 2)
    if not coding.multiples:
        return {
            "scales": scales,
            "biases": coding.as_float(centred.addcmul_(spans, pattern.shifts)),
        }
    unit = units["biases"]
    width = torch.maximum(spans * (0.6 if coding.bits == 2 else 1), unit * -pattern.phases)
    multiples = centred.addcmul_(width, pattern.shifts).div_(unit).nan_to_num_().round_()
    return {"scales": scales, "biases": multiples.clamp_(0, coding.multiples[-1]).mul_(unit)}


def _whole_scales(allowed: range, pattern: _Pattern, spans: Tensor, unit: Tensor) -> Tensor:
    spans = (spans / unit).nan_to_num_(0, 0, 0)[..., None]
    stride = (spans * pattern.stride).clamp_(min=1)
    least = torch.minimum(spans * pattern.least, allowed[-1] - stride * pattern.last)
    multiples = (
        least.clamp_(min=0).addcmul(stride, pattern.strides).round_().clamp_(max=allowed[-1])
    )
    multiples[:, 1:].neg_()
    return multiples.flatten(1).mul_(unit)


def _spans(coding: Coding, low: Tensor, high: Tensor) -> Tensor:
    """The size of scale that just covers low..high, for each sign: [..., 1] to [..., signs]."""
    first, last = coding.levels[coding.first_code], coding.levels[-1]
    if coding.has_biases:
        return (high - low) / (last - first)
    if coding.flips:
        low, high = torch.cat([low, -high], -1), torch.cat([high, -low], -1)
    return torch.maximum(low / first, high / last)


def _past_underflow(coding: Coding, values: Tensor) -> Tensor:
    """So that what is tiny rounds away from zero, and still covers its values."""
    limits = torch.finfo(coding.dtype)
    return values.add(values.sign(), alpha=limits.smallest_normal * limits.eps / 2)


@cache
def _pattern(coding: Coding, device: torch.device) -> _Pattern:
    """A search takes 32 candidates at a time. Many times more would gain 1 to 2%."""
    bits, length = coding.bits, max(1, coding.group_cols / 32)
    if coding.has_biases:
        clipped = (0.85 if bits < 4 else 0.6) * length**0.35  # steps, at each end
        most = {2: 0.95, 3: 1.02}.get(bits, 1.08)
        count, phases = (64, 1) if not coding.multiples else (8 if bits == 2 else 12, 8)
    else:
        clipped, most = 1.3 * length**0.5, 1.2 if bits <= 4 else 1.12
        count, phases = (32 if bits == 4 else 64) // (1 + coding.flips), 1
    least = 1 - min(clipped / 2 ** (bits - 1), 0.65)
    stride = (most - least) / (count - 1)
    index = torch.arange(count * phases, dtype=torch.float32, device="cpu")
    strides = index // phases
    shifts = (index % phases + 0.5) / phases if phases > 1 else (index * _GOLDEN + 0.5) % 1
    shifts -= 0.5
    # The plainest comes first, and so wins where the squares of errors overflow or vanish.
    order = ((least + stride * strides - 1).abs() * 2**bits + shifts.abs()).argsort(stable=True)
    strides = strides[order].expand(1 + coding.flips, -1)
    return _Pattern(least, stride, count - 1, strides.to(device), phases, shifts[order].to(device))
