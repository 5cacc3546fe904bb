"""What a write to a trellis matrix needs beyond a new search of its rows.

A search gives back the old codes for any change that is smaller than the format's own error. So a
small change keeps the path, and moves codes at random among the levels that it offers. A larger
one is searched for, with enough noise added to leave the old codes. Both are right on average.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad

from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes, unpack_codes
from anybit.formats.rotation import rotate
from anybit.formats.spec import Parts, Spec
from anybit.formats.trellis import DEVIATIONS, DISTORTIONS
from anybit.formats.viterbi import MEMORY, level_indices
from anybit.tensor.random_rounding import round_at_random, seeded_by

_SUBSETS = 4  # of the levels. The path chooses one, and a code's upper bits choose within it.
# In squared errors of the format: how far from the old codes a search forgets them.
_REACH = 1.8
_ROW_SCALES = 2.0**-12, 65504  # where the largest must lie, for fp16 to hold them well
_LEAST_COSINE = 0.9  # with its old values, of a row that is changed rather than replaced
_COST_OF_ROUNDING_AGAIN = 8  # a row that was not replaced, in errors of a first fit


def nudge(spec: Spec, parts: Parts, old: Tensor, new: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """old, new: [rows, cols] fp32. Returns new parts, and [rows] of whether the path can follow."""
    bits, row_scales = spec.kind.bits, parts["row_scales"].float()[:, None]
    factors, rest = _split(parts, old, new)
    change = rotate(pad(rest / (factors * row_scales), (0, spec.blocks * BLOCK - spec.cols)))
    codes = unpack_codes(parts["codes"], bits)
    table, indices = change.new_tensor(spec.kind.entries), level_indices(pad(codes, (MEMORY, 0)))
    levels, steps = table[indices.int()], change.sign().nan_to_num(0).int()
    neighbours = indices + _SUBSETS * steps
    # A level at an end of its subset cannot move outwards, so the others make up for it.
    is_stuck = (neighbours < 0) | (neighbours >= len(table))
    gaps = table[torch.where(is_stuck, indices, neighbours)] - levels
    chances = change / (1 - is_stuck.float().mean(1, keepdim=True)) / gaps
    chances = torch.where(gaps != 0, chances, 0)
    moves = gaps.new_empty(gaps.shape).uniform_(generator=seeded_by(codes)) < chances
    # Those that move are more often on their way in, which shortens the row.
    aims, found = levels + change, levels + gaps * moves
    row_scales = row_scales * factors * (1 + _share(aims - found, aims))
    stored = round_at_random(row_scales[:, 0].nan_to_num(0), torch.float16)
    noise = (chances * gaps.square()).mean(1) / (DISTORTIONS[bits] * DEVIATIONS[bits] ** 2)
    follows = (noise < 1 + _REACH) & (chances.amax(1) <= 1) & row_scales[:, 0].isfinite()
    codes = pack_codes(codes + 2 * steps * moves, bits)
    return {**parts, "codes": codes, "row_scales": stored}, follows & stored.isfinite()


def dithered(spec: Spec, parts: Parts, old: Tensor, new: Tensor) -> Tensor:
    """What to search for, in the rows whose path cannot follow."""
    scales = parts["col_scales"].float()
    needed = _REACH * DISTORTIONS[spec.kind.bits] * (new / scales).square().mean(1, keepdim=True)
    missing = needed - _split(parts, old, new)[1].square().mean(1, keepdim=True)
    noise = new.new_empty(new.shape).normal_(generator=seeded_by(parts["codes"]))
    return new + noise * missing.nan_to_num(0, 0, 0).clamp(min=0).sqrt() * scales


def needs_new_columns(spec: Spec, parts: Parts, runs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Whether fitting the whole matrix anew loses less than keeping its column scales.

    `runs` has the old and new values of all rows, a few at a time.
    """
    scales = parts["col_scales"].float()
    shares = (scales / scales.abs().max()).square()
    columns, kept, disturbed, largest = torch.zeros_like(shares), 0.0, 0.0, 0.0
    for old, new in runs:
        old, new = old / scales, new / scales
        squares = new.square()
        if not (means := squares.mean(1)).isfinite().all():  # `to_empty` leaves scales of zero
            return True
        is_replaced = cosine_similarity(old, new).abs() < _LEAST_COSINE
        # The rotation gives each column of a row the same error, before that column's scale.
        kept += float(means[is_replaced].sum() * shares.sum())
        disturbed += float(squares[~is_replaced].sum(0) @ shares)
        columns += squares.sum(0) * shares
        largest = max(largest, float(means.max()) ** 0.5 / DEVIATIONS[spec.kind.bits])
    if not _ROW_SCALES[0] <= largest <= _ROW_SCALES[1]:
        return True
    anew = float(columns.sqrt().sum()) ** 2 / spec.cols  # with the best scales
    return anew + _COST_OF_ROUNDING_AGAIN * disturbed <= kept


def _split(parts: Parts, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """The factor that each row's scale can take, and the rest of the change, in scaled columns."""
    scales = parts["col_scales"].float()
    change, old = (new - old) / scales, old / scales
    share = _share(change, old).nan_to_num(0, 0, 0)
    return 1 + share, change - share * old


def _share(change: Tensor, rows: Tensor) -> Tensor:
    return (change * rows).sum(1, True) / rows.square().sum(1, True)
