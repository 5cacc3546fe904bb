"""The trellis formats as grids, and their error feedback."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.backends.viterbi import search_for
from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes
from anybit.formats.rotation import rotate
from anybit.formats.spec import MAX_TRELLIS_COLS
from anybit.formats.trellis import column_scales, in_level_units, levels_of
from anybit.formats.viterbi import LOOKAHEAD, MAX_COLS, MEMORY, Feedback
from anybit.quantization.rounding.feedback import damping_shares, factor
from anybit.quantization.rounding.format_grid import FormatGrid
from anybit.quantization.rounding.grid import Objective, Shape

_EVENNESS = 1.0  # of the column scales, for an ordinary column and not for an outlier
_WORTHWHILE = 1.01  # a window's loss without feedback within it, which takes ten times as long
_CHUNK = 512  # rows of the Hessian that are rotated at once


@dataclass(frozen=True)
class TrellisGrid(FormatGrid):
    def stored_bytes(self, shape: Shape) -> int | None:
        return super().stored_bytes(shape) if shape[1] <= MAX_TRELLIS_COLS else None

    def objective(self, weight: Tensor, hessian: Tensor, tokens: int = 0) -> "TrellisObjective":
        return TrellisObjective(self, weight, hessian, tokens)


@dataclass(frozen=True)
class _Window:
    """Columns that one search sees. It settles those before the next window's start."""

    places: slice
    inverse: Tensor  # of their own block of the feedback
    feedback: Feedback | None  # unless it gains too little to be worth its time


class TrellisObjective(Objective):
    def __init__(self, grid: TrellisGrid, weight: Tensor, hessian: Tensor, tokens: int) -> None:
        self._grid = grid
        of_own, of_median = damping_shares(len(hessian), tokens)
        self.doubt = of_own + of_median
        diagonal = hessian.diagonal()
        unit = diagonal.max()
        own = diagonal / unit
        damping = of_own * own + (of_median * own.median()).clamp(min=1e-4 * own.mean())
        self._col_scales = column_scales(weight, own + damping, _EVENNESS)
        scales = self._col_scales.float() / self._col_scales.abs().max()
        width = BLOCK * grid.spec((1, len(hessian))).blocks
        while not (factors := factor(_rotated(hessian, unit, damping, scales, width))):
            damping *= 4
        self._feedback, importance = factors
        importance /= importance.mean()
        starts = range(0, max(1, width - LOOKAHEAD), MAX_COLS - LOOKAHEAD)
        self._windows = [self._window(slice(at, at + MAX_COLS), importance) for at in starts]

    def round_rows(self, weights: Tensor, refit: bool) -> dict[str, Tensor]:
        spec = self._grid.spec((len(weights), weights.shape[1]))
        search = search_for(weights.device)
        values, row_scales = in_level_units(spec, weights, self._col_scales)
        levels, errors = values.new_tensor(spec.kind.entries), torch.empty_like(values)
        codes = values.new_zeros(len(values), MEMORY + values.shape[1], dtype=torch.uint8)
        for window in self._windows:
            here, done = window.places, slice(window.places.start)
            pull = errors[:, done] @ self._feedback[here, done].T
            # The values that would best make up for all errors so far.
            aims = torch.addmm(values[:, here], pull, window.inverse.T)
            own = codes[:, here.start : here.stop + MEMORY]
            own[:, MEMORY:] = search(aims, levels, own[:, :MEMORY], window.feedback)
            errors[:, here] = values[:, here] - levels_of(spec.kind, own)
        return {
            "codes": pack_codes(codes[:, MEMORY:], spec.kind.bits),
            "row_scales": row_scales,
            "col_scales": self._col_scales,
        }

    def _window(self, places: slice, importance: Tensor) -> _Window:
        block, importance = self._feedback[places, places], importance[places]
        identity = torch.eye(len(block), dtype=block.dtype, device=block.device)
        inverse = torch.linalg.solve_triangular(block, identity, upper=False, unitriangular=True)
        is_worthwhile = importance @ block.square().sum(1) > _WORTHWHILE * importance.sum()
        feedback = Feedback((identity - inverse).contiguous(), importance)
        return _Window(places, inverse, feedback if is_worthwhile else None)


def _rotated(hessian: Tensor, unit: Tensor, damping: Tensor, scales: Tensor, width: int) -> Tensor:
    """`hessian / unit`, damped, for the scaled, padded and rotated columns. It takes one copy."""
    cols = len(hessian)
    result = hessian.new_zeros(width, width)
    torch.div(hessian, unit, out=result[:cols, :cols]).mul_(scales).mul_(scales[:, None])
    added = damping * scales.square()
    result.diagonal().add_(pad(added, (0, width - cols), value=float(added.mean())))
    for view in (result, result.T):
        for rows in view.split(_CHUNK):
            rows.copy_(rotate(rows))
    return result
