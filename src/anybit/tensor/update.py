"""Changes a matrix without rounding it again, as merging an adapter must.

A tuning moves a weight by about a hundredth of a step of a 4-bit grid, and any new rounding may
cost much of what it gains. So the codes stay, and the change is kept beside them as a low-rank
term. The result is a float matrix where that is smaller, or the codes cannot take the change.
"""

from dataclasses import replace

import torch
from torch import Tensor

from anybit.tensor.fit import check_values
from anybit.tensor.quantized import QuantizedTensor

_ROWS_AT_ONCE, _VALUES_AT_ONCE = 4096, 2**22
_ROW_TERMS = ("row_scales", "row_offsets")


def float_values(weight: Tensor) -> Tensor:
    """A plain fp32 tensor, whether or not the weight is quantized."""
    if isinstance(weight, QuantizedTensor):
        return weight.dequantize(torch.float32)
    return weight.detach().float()


def with_update(weight: Tensor, up: Tensor, down: Tensor, gains: Tensor | None = None) -> Tensor:
    """`gains[:, None] * (weight + up @ down)`, for up of [rows, rank] and down of [rank, cols].

    The term is held in fp32, and rounded to bfloat16 when it is stored.
    """
    up, down = (each.detach().to(weight.device, torch.float32) for each in (up, down))
    for each in (up, down, *(() if gains is None else (gains,))):
        check_values(each, "The adapter")
    is_used = up.any(0) & down.any(1)
    up, down = up[:, is_used], down[is_used]
    if isinstance(weight, QuantizedTensor) and _has_room(weight, len(down), gains is not None):
        parts = weight._parts()
        if weight._spec.rank:
            up, down = torch.cat([parts["up"], up], 1), torch.cat([parts["down"], down])
        if gains is not None:
            up = up * gains[:, None]
            parts |= {name: parts[name] * gains for name in _ROW_TERMS if name in parts}
        spec, parts = replace(weight._spec, rank=len(down)), parts | {"up": up, "down": down}
        return QuantizedTensor._from_parts(spec, parts, weight.dtype, weight.device)
    values = float_values(weight) + up @ down
    return round_at_random(values if gains is None else values * gains[:, None], weight.dtype)


def with_rows(weight: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """The matrix with `values`, [n, cols], in those n rows. Each takes one rank of the term."""
    check_values(values, "The adapter")
    rows, values = rows.to(weight.device), values.detach().to(weight.device, torch.float32)
    whole = float_values(weight).index_copy(0, rows, values)
    if not (isinstance(weight, QuantizedTensor) and _has_room(weight, len(rows), False)):
        return round_at_random(whole, weight.dtype)
    near = QuantizedTensor(weight._packed.clone(), weight._spec_json, torch.float32)
    near._refit(whole)  # so that the term holds only what the codes miss
    choice = torch.arange(len(weight), device=weight.device)[:, None] == rows
    return with_update(near.to(weight.dtype), choice, values - near._rows(rows, torch.float32))


def differing_rows(weight: QuantizedTensor, values: Tensor) -> Tensor:
    """The rows of `values` that are no copy of the weight's, in any precision."""
    differs = []
    for start in range(0, len(values), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        old, new = weight._rows(some, torch.float32), values[some].to(weight.device, torch.float32)
        copies = old, old.bfloat16(), old.half()
        differs.append(~torch.stack([(each == new).all(1) for each in copies]).any(0))
    return torch.cat(differs).nonzero()[:, 0]


def is_same(first: Tensor, second: Tensor) -> bool:
    """Whether the two are stored alike, so that one can stand for both."""
    if isinstance(first, QuantizedTensor) and isinstance(second, QuantizedTensor):
        ours, theirs = first._parts(), second._parts()
        return first._spec == second._spec and all(ours[name].equal(theirs[name]) for name in ours)
    are_plain = not any(isinstance(each, QuantizedTensor) for each in (first, second))
    return are_plain and first.equal(second)


def round_at_random(values: Tensor, dtype: torch.dtype) -> Tensor:
    """From fp32, right on average. Rounding to nearest would erase most of a light update."""
    if dtype.itemsize >= 4:
        return values.to(dtype)
    # The same for each run, but not for each tensor.
    draws, rounded = torch.Generator().manual_seed(hash(float(values.sum()))), []
    for some in values.flatten().split(_VALUES_AT_ONCE):
        near, far = _neighbours(some, dtype)
        chance = (some - near) / (far.float() - near)
        is_far = torch.rand(len(some), generator=draws, device="cpu").to(some.device) < chance
        rounded.append(torch.where(is_far, far, near))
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


def _has_room(weight: QuantizedTensor, rank: int, has_gains: bool) -> bool:
    spec = weight._spec
    if spec.rank + rank > spec.cols or (has_gains and "row_scales" not in spec.parts):
        return False
    wider = replace(spec, rank=spec.rank + rank)
    return not rank or wider.stored_bytes < weight.numel() * weight.itemsize
