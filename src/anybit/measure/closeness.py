"""Compares tensors where a few elements are expected to stray, as after rounding."""

import torch
from torch import Tensor

from anybit.engine.values import number
from anybit.errors import AnybitError
from anybit.tensor import QuantizedTensor

_HARD_LIMIT = 10  # tolerances


class NotCloseError(AnybitError, AssertionError):
    pass


def assert_close(
    actual: Tensor, expected: Tensor, *, rtol: float = 1e-3, atol: float = 1e-5, outliers: float = 0
) -> None:
    """Raises an AssertionError unless `|actual - expected| <= atol + rtol * |expected|`.

    A share `outliers` (0 to 1) of the elements may miss that, but none by more than ten times.
    NaN is never close, and an infinity is close only to itself.
    """
    __tracebackhide__ = True
    rtol, atol = number("rtol", rtol, 0), number("atol", atol, 0)
    outliers = number("outliers", outliers, 0, 1)
    found, wanted = _as_double(actual), _as_double(expected)
    if found.shape != wanted.shape:
        raise NotCloseError(f"The shapes differ: {list(found.shape)} and {list(wanted.shape)}.")
    misses = (found - wanted).abs() / (atol + rtol * wanted.abs())
    misses = torch.where(found == wanted, 0, misses.nan_to_num(torch.inf, torch.inf))
    count, total = int((misses > 1).sum()), misses.numel()
    if not count or (count / total <= outliers and misses.max() <= _HARD_LIMIT):
        return
    at = tuple(map(int, torch.unravel_index(misses.argmax(), misses.shape)))
    raise NotCloseError(
        f"{count:,} of {total:,} elements ({count / total:.3%}) miss the tolerance, where "
        f"{outliers:.3%} may, by at most {_HARD_LIMIT} times. The worst, at {list(at)}, is "
        f"{found[at].item():.6g} for {wanted[at].item():.6g}: {misses[at].item():.3g} times."
    )


def _as_double(values: object) -> Tensor:
    if not isinstance(values, Tensor):
        return torch.as_tensor(values, dtype=torch.float64, device="cpu")
    plain = values.dequantize() if isinstance(values, QuantizedTensor) else values
    return plain.detach().cpu().to(torch.promote_types(plain.dtype, torch.float64))
