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
from anybit.tensor.random_rounding import round_at_random
from anybit.tensor.refit import is_copy

_ROWS_AT_ONCE = 4096
_PRECISIONS = torch.float32, torch.bfloat16, torch.float16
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
    if isinstance(weight, QuantizedTensor) and _has_room(weight, len(down), gains):
        parts = weight._parts()
        if weight._spec.rank:
            up, down = torch.cat([parts["up"], up], 1), torch.cat([parts["down"], down])
        if gains is not None:
            up = up * gains[:, None]
            for name in parts.keys() & _ROW_TERMS:  # a trellis's are fp16
                parts[name] = round_at_random(parts[name] * gains.float(), parts[name].dtype)
        spec, parts = replace(weight._spec, rank=len(down)), parts | {"up": up, "down": down}
        return QuantizedTensor._from_parts(spec, parts, weight.dtype, weight.device)
    values = float_values(weight) + up @ down
    return round_at_random(values if gains is None else values * gains[:, None], weight.dtype)


def with_rows(weight: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """The matrix with `values`, [n, cols], in those n rows. Each takes one rank of the term."""
    check_values(values, "The adapter")
    rows, values = rows.to(weight.device), values.detach().to(weight.device, torch.float32)
    whole = float_values(weight).index_copy(0, rows, values)
    if not (isinstance(weight, QuantizedTensor) and _has_room(weight, len(rows), None)):
        return round_at_random(whole, weight.dtype)
    # The codes come near first, so that the term holds only what they miss.
    parts = weight._write(whole, torch.float32).apply_to_changed_rows()
    near = QuantizedTensor._from_parts(weight._spec, parts, weight.dtype, weight.device)
    choice = torch.arange(len(weight), device=weight.device)[:, None] == rows
    return with_update(near, choice, values - near._rows(rows, torch.float32))


def differing_rows(weight: QuantizedTensor, values: Tensor) -> Tensor:
    """The rows of `values` that are no copy of the weight's, in any precision."""
    differs = []
    for start in range(0, len(values), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        old, new = weight._rows(some, torch.float32), values[some].to(weight.device, torch.float32)
        copies = [is_copy(weight._spec, old, new, each) for each in _PRECISIONS]
        differs.append(~torch.stack(copies).any(0))
    return torch.cat(differs).nonzero()[:, 0]


def is_same(first: Tensor, second: Tensor) -> bool:
    """Whether the two are stored alike, so that one can stand for both."""
    if isinstance(first, QuantizedTensor) and isinstance(second, QuantizedTensor):
        ours, theirs = first._parts(), second._parts()
        return first._spec == second._spec and all(ours[name].equal(theirs[name]) for name in ours)
    are_plain = not any(isinstance(each, QuantizedTensor) for each in (first, second))
    return are_plain and first.equal(second)


def _has_room(weight: QuantizedTensor, rank: int, gains: Tensor | None) -> bool:
    spec = weight._spec
    if spec.rank + rank > spec.cols or (gains is not None and not _can_scale(weight, gains)):
        return False
    wider = replace(spec, rank=spec.rank + rank)
    return not rank or wider.stored_bytes < weight.numel() * weight.itemsize


def _can_scale(weight: QuantizedTensor, gains: Tensor) -> bool:
    if (scales := weight._parts().get("row_scales")) is None:
        return False
    return bool((scales * gains.float()).abs().max() <= torch.finfo(scales.dtype).max)
