"""Rounds floats up or down at random, so that a change below one step is kept on average."""

import torch
from torch import Tensor

_VALUES_AT_ONCE = 2**22


def seeded_by(codes: Tensor) -> torch.Generator:
    """The same for each run, but not for each matrix."""
    return torch.Generator(codes.device).manual_seed(int(codes.sum()))


def round_at_random(values: Tensor, dtype: torch.dtype) -> Tensor:
    """From fp32, right on average. Rounding to nearest would erase most of a light update."""
    if dtype.itemsize >= 4:
        return values.to(dtype)
    # The same for each run, but not for each tensor.
    draws, rounded = torch.Generator().manual_seed(hash(float(values.sum()))), []
    for some in values.flatten().split(_VALUES_AT_ONCE):
        near, far = _neighbours(some, dtype)
        chance = (some - near) / (far.float() - near)
        drawn = torch.rand(len(some), generator=draws, dtype=torch.float32, device="cpu")
        rounded.append(torch.where(drawn.to(some.device) < chance, far, near))
    return torch.cat(rounded).view(values.shape)


def rounding_variance(values: Tensor, dtype: torch.dtype) -> float:
    """Of `round_at_random`, summed. It is not finite where the values overflow."""
    total = 0.0
    for some in values.detach().flatten().split(_VALUES_AT_ONCE):
        near, far = _neighbours(some, dtype)
        total += float(((some - near) * (far - some)).abs().sum())
    return total


def _neighbours(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest number of that dtype, and the one on the value's other side."""
    near = values.to(dtype)
    return near, near.nextafter(torch.where(values > near, torch.inf, -torch.inf).to(dtype))
