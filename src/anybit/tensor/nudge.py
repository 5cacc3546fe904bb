"""Moves a matrix in a table format by less than one step of its grid, for a write to its values.

Rounding to nearest would give back the old codes, and a new fit would add as much error again as
the first. So the grid stays, and each code moves at random, with the chance that makes it right on
average. That noise is independent, and a model hardly feels it. Moving the group scales, or only
the codes with the largest updates, leaves less error in the weights and far more in the model.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes, unpack_codes
from anybit.formats.spec import Parts, Spec
from anybit.tensor.random_rounding import seeded_by

# In steps of the grid. Past either, a new fit loses less.
_LARGEST_MOVE, _LARGEST_MEAN_MOVE = 2.0, 0.25


def nudge(spec: Spec, parts: Parts, old: Tensor, new: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """old, new: [rows, cols] fp32. Returns new parts, and [rows] of whether the grid can follow."""
    kind, moved = spec.kind, {name: part.clone() for name, part in parts.items()}
    factors = _row_factors(old, new) if "row_scales" in parts else torch.ones_like(old[:, :1])
    for name in parts.keys() & {"row_scales", "row_offsets"}:
        moved[name] *= factors[:, 0]
    scales = parts["scales"].float()
    if kind.scale == "exponent":
        scales = torch.exp2(scales - 127)
    else:
        scales = scales * parts["row_scales"][:, None]
    scales = scales.repeat_interleave(spec.group_cols, 1)[:, : spec.cols]
    if kind.table == "even":
        table = torch.arange(2**kind.bits, device=old.device).float()
    else:
        table = parts["table"].float()
    table, change = table.expand(spec.rows, -1).contiguous(), new / factors - old
    step = (table.amax(1) - table.amin(1)) / (table.shape[1] - 1) * scales.abs().mean(1)
    sizes = change.abs()
    follows = (sizes.amax(1) < _LARGEST_MOVE * step) & (sizes.mean(1) < _LARGEST_MEAN_MOVE * step)
    codes = unpack_codes(parts["codes"], kind.bits)[:, : spec.cols].long()
    codes = _round_at_random(table, codes, (change / scales).nan_to_num(0, 0, 0))
    moved["codes"] = pack_codes(pad(codes, (0, spec.blocks * BLOCK - spec.cols)), kind.bits)
    return moved, follows


def _row_factors(old: Tensor, new: Tensor) -> Tensor:
    """A row's own scale takes a change in its length, such as DoRA's, without rounding."""
    share = ((new - old) * old).sum(1, True) / old.square().sum(1, True)
    return 1 + share.nan_to_num(0, 0, 0).clamp(min=-0.5)


def _round_at_random(table: Tensor, codes: Tensor, change: Tensor) -> Tensor:
    rising, order = table.sort(dim=1, stable=True)
    entries = table.gather(1, codes)
    # A weight at an end of the table cannot move outwards, so the others make up for it.
    is_stuck = entries == torch.where(change > 0, rising[:, -1:], rising[:, :1])
    aim = entries + change / (1 - is_stuck.float().mean(1, keepdim=True)).clamp(min=0.5)
    above = torch.searchsorted(rising, aim).clamp_(1, rising.shape[1] - 1)
    low, high = rising.gather(1, above - 1), rising.gather(1, above)
    draws = torch.rand(aim.shape, generator=seeded_by(codes), device=aim.device, dtype=aim.dtype)
    return order.gather(1, above - (aim - low <= draws * (high - low)).long())
