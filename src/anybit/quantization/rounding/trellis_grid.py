"""The trellis formats as grids, and their error feedback."""

from collections.abc import Sequence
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
from anybit.formats.viterbi import LOOKAHEAD, MAX_COLS, MEMORY, OWN_MISSES, Feedback
from anybit.quantization.rounding.feedback import damping_shares, factor
from anybit.quantization.rounding.format_grid import FormatGrid
from anybit.quantization.rounding.grid import Objective, Shape

_EVENNESS = 8  # so that only a column with many times the mean effect is scaled by its importance
# A plain search is blind to its own errors, which costs more the more columns it settles. The
# longest run is taken for which that adds little to the loss. If there is none, feedback inside
# the search is worth ten times the time.
_RUNS, _TOLERANCE = (MAX_COLS - LOOKAHEAD, 128, 64), 0.015
# Of a typical diagonal entry. Feedback drives errors into whatever costs nothing, such as pruned
# columns, and would push its aims past the outermost levels.
_FLOOR = 0.03
_PANEL = 256  # columns whose errors are passed on together
_CHUNK = 128  # rows of the Hessian that are rotated at once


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
        self._windows = _plan_windows(self._feedback, importance / importance.mean())

    def round_rows(self, weights: Tensor, refit: bool) -> dict[str, Tensor]:
        with torch.autocast(weights.device.type, enabled=False):
            return self._round(weights)

    def _round(self, weights: Tensor) -> dict[str, Tensor]:
        spec = self._grid.spec((len(weights), weights.shape[1]))
        search, feedback = search_for(weights.device), self._feedback
        values, row_scales = in_level_units(spec, weights, self._col_scales)
        levels = values.new_tensor(spec.kind.entries)
        codes = values.new_zeros(len(values), MEMORY + values.shape[1], dtype=torch.uint8)
        errors, pulls = (_spaced(values, values.shape).zero_() for _ in range(2))
        passed = 0
        for window in self._windows:
            here, start = window.places, window.places.start
            if start - passed >= _PANEL:
                pulls[:, start:].addmm_(errors[:, passed:start], feedback[start:, passed:start].T)
                passed = start
            pull = pulls[:, here].addmm(errors[:, passed:start], feedback[here, passed:start].T)
            # The values that would best make up for all errors so far.
            aims = values[:, here].addmm(pull, window.inverse.T)
            own = codes[:, start : here.stop + MEMORY]
            own[:, MEMORY:] = search(aims, levels, own[:, :MEMORY], window.feedback)
            errors[:, here] = values[:, here] - levels_of(spec.kind, own)
        return {
            "codes": pack_codes(codes[:, MEMORY:], spec.kind.bits),
            "row_scales": row_scales,
            "col_scales": self._col_scales,
        }


def _plan_windows(feedback: Tensor, importance: Tensor) -> list[_Window]:
    """From the end, where errors cost most, since few columns are left to make up for them."""

    def blindness(run: int) -> float:
        here = slice(max(0, end - run), end)
        block = feedback[here, here]
        return float(importance[here] @ (block.square().sum(1) - 1)) / len(block)

    end = len(importance) - OWN_MISSES  # for so few, the feedback inside a search is exact
    windows = [_window(feedback, importance, slice(end, len(importance)), is_blind=False)]
    while end:
        run = next((each for each in _RUNS if blindness(each) < _TOLERANCE), None)
        places = slice(max(0, end - (run or _RUNS[-1])), end + LOOKAHEAD)
        windows.append(_window(feedback, importance, places, is_blind=run is not None))
        end = places.start
    return windows[::-1]


def _window(feedback: Tensor, importance: Tensor, places: slice, is_blind: bool) -> _Window:
    block = feedback[places, places]
    identity = torch.eye(len(block), dtype=block.dtype, device=block.device)
    inverse = torch.linalg.solve_triangular(block, identity, upper=False, unitriangular=True)
    within = None if is_blind else Feedback((identity - inverse).contiguous(), importance[places])
    return _Window(places, inverse, within)


def _spaced(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Empty. Rows a power of two apart would evict each other, and halve a product's rate."""
    return like.new_empty(shape[0], shape[1] + 16)[:, : shape[1]]


def _rotated(hessian: Tensor, unit: Tensor, damping: Tensor, scales: Tensor, width: int) -> Tensor:
    """`hessian / unit`, damped, for the scaled, padded and rotated columns. It takes one copy."""
    spare, result = width - len(hessian), _spaced(hessian, (width, width))
    typical = (scales.abs() * (hessian.diagonal() / unit).sqrt()).mean().square()
    added = damping * scales.square() + _FLOOR * typical
    added = pad(added, (0, spare), value=float(added.mean()))
    for here in (slice(start, start + _CHUNK) for start in range(0, width, _CHUNK)):
        rows = (hessian[here] / unit).mul_(scales).mul_(scales[here, None])
        rows = pad(rows, (0, spare, 0, len(added[here]) - len(rows))) if spare else rows
        rows[:, here].diagonal().add_(added[here])
        result[here] = rotate(rows)
    for columns in result.split(_CHUNK, 1):
        columns.copy_(rotate(columns, dim=0))
    return result
