"""Fits a matrix to the least `sum(error @ hessian @ error)` over its rows.

This is GPTQ (Frantar et al., 2023), in its LDL form. The grid rounds one group at a time, so groups
go in order of importance, and columns in order of importance within their group.

Two usual additions are left out. Beside error feedback, channel scales (AWQ) lower a layer's
held-out output error by 3.5% at most, and raise it by up to 16%. A factor for each matrix, to undo
the shrinkage of rounding, lowers a 1.7B model's divergence by only 0.5%.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from anybit.quantization.rounding.grid import Grid, Objective

# A sampled Hessian overstates correlations, and knows little of quiet columns. Each share of
# damping has a floor, and a part that grows with the columns for each token sampled.
_SHARE_OF_OWN_DIAGONAL = 0.05, 1.2
_SHARE_OF_MEDIAN_DIAGONAL = 0.25, 1.5
_PANEL = 256
MAX_RUN = 128  # columns that are rounded together


@dataclass(frozen=True)
class Run:
    """Columns that are rounded together: a group, or a part of a longer one."""

    group: int
    places: slice  # in the order of rounding

    @property
    def cols(self) -> int:
        return int(self.places.stop - self.places.start)


class GroupGrid(Grid):
    """A grid that rounds one group of neighbouring columns at a time."""

    @abstractmethod
    def group_cols(self, cols: int) -> int:
        """How many neighbouring columns share a scale."""

    @abstractmethod
    def fit_scales(self, weights: Tensor, importance: Tensor, order: Tensor) -> "Rounding":
        """Chooses what a whole row shares. weights: [rows, cols], fp32; importance: [cols].

        The columns will be rounded in `order`.
        """

    def objective(self, weight: Tensor, hessian: Tensor, tokens: int = 0) -> "GroupObjective":
        return GroupObjective(self, hessian, tokens)


class Rounding(ABC):
    """Some rows of a matrix, while their columns are rounded."""

    values: Tensor  # [rows, cols]; the weights, in the grid's own units and the order of rounding

    @abstractmethod
    def round_columns(
        self, run: Run, aim: Tensor, feedback: Tensor, importance: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Each column in turn aims at its part of `aim` plus `feedback[col, :col]` times the
        errors before it, and its miss counts by its importance.

        Returns the rounded values, and a function that keeps them in the rows of a [rows, 1] mask.
        """

    @abstractmethod
    def parts(self) -> dict[str, Tensor]:
        """Once every run has been kept."""

    def refit_levels(self, errors: Tensor, hessian: Tensor) -> Tensor:
        """Improves what the codes stand for. Returns how much each rounded value moved."""
        return torch.zeros_like(errors)


class GroupObjective(Objective):
    """Damped, ordered and factored."""

    def __init__(self, grid: GroupGrid, hessian: Tensor, tokens: int = 0) -> None:
        self.grid, group_cols = grid, grid.group_cols(len(hessian))
        of_own, of_median = damping_shares(len(hessian), tokens)
        self.doubt = of_own + of_median
        diagonal = hessian.diagonal().cpu()
        groups = torch.arange(len(diagonal), device="cpu").split(group_cols)
        peaks = [float(diagonal[each].max()) for each in groups]
        self.runs: list[Run] = []
        ordered, start = [], 0
        for group in sorted(range(len(groups)), key=lambda each: -peaks[each]):
            columns = groups[group]
            ordered.append(columns[diagonal[columns].argsort(descending=True, stable=True)])
            for run in columns.split(MAX_RUN):
                self.runs.append(Run(group, slice(start, start + len(run))))
                start += len(run)
        self.order = torch.cat(ordered).to(hessian.device)
        self.hessian = hessian[self.order[:, None], self.order].div_(diagonal.max())
        own = self.hessian.diagonal()
        floor = (of_median * own.median()).clamp(min=1e-4 * own.mean())
        damping = of_own * own + floor
        while True:
            own += damping
            if factors := factor(self.hessian.clone()):
                break
            damping *= 4
        self.feedback, self.importance = factors

    @cached_property
    def alone(self) -> dict[int, tuple[Tensor, Tensor, Tensor] | None]:
        """By a run's first place: the inverse and the factors of its own block of the Hessian."""
        found = {}
        for here in (run.places for run in self.runs):
            factors = factor((own := self.hessian[here, here]).clone())
            found[here.start] = (torch.linalg.inv(own), *factors) if factors else None
        return found

    def round_rows(self, weights: Tensor, refit: bool) -> dict[str, Tensor]:
        importance = self.importance[self.order.argsort()]
        rounding = self.grid.fit_scales(weights, importance, self.order)
        errors = _round_in_order(rounding, self)
        if refit:
            errors -= rounding.refit_levels(errors, self.hessian)
            _revisit_groups(rounding, self, errors)
        return rounding.parts()

    def on(self, grid: Grid) -> "GroupObjective | None":
        cols = len(self.hessian)
        if not isinstance(grid, GroupGrid) or grid.group_cols(cols) != self.grid.group_cols(cols):
            return None
        other = copy.copy(self)
        other.grid = grid
        return other


def damping_shares(cols: int, tokens: int) -> tuple[float, float]:
    """Of each column's own diagonal entry, and of the median one."""
    scarcity = min(cols / tokens, 2) if tokens else 0
    of_own, of_median = (
        least + slope * scarcity
        for least, slope in (_SHARE_OF_OWN_DIAGONAL, _SHARE_OF_MEDIAN_DIAGONAL)
    )
    return of_own, of_median


def factor(hessian: Tensor) -> tuple[Tensor, Tensor] | None:
    """Unit lower triangular F and diagonal D with hessian = F.T @ D @ F, if it is positive.

    It overwrites the Hessian, a panel of rows at a time from the last, and so needs no copy.
    """
    for start in reversed(range(0, len(hessian), _PANEL)):
        end = start + _PANEL
        panel, below = hessian[start:end, :end], hessian[end:]
        panel.addmm_(below[:, start:end].T, below[:, :end], alpha=-1)
        flipped, failure = torch.linalg.cholesky_ex(panel[:, start:].flip(0, 1))
        if failure.item():
            return None
        upper = flipped.flip(0, 1)
        panel[:, :start] = torch.linalg.solve_triangular(upper, panel[:, :start], upper=True)
        panel[:, start:], hessian[start:end, end:] = upper.T, 0
    roots = hessian.diagonal().clone()
    return hessian.div_(roots[:, None]), roots.square()


def _panels(runs: Sequence[Run]) -> Iterator[tuple[slice, list[Run]]]:
    """Runs, with the places that they span. One wide product brings all other columns' errors to a
    panel; one for each run would wait on memory."""
    for _, each in groupby(runs, lambda run: run.places.start // _PANEL):
        own = list(each)
        yield slice(own[0].places.start, own[-1].places.stop), own


def _round_in_order(rounding: Rounding, objective: GroupObjective) -> Tensor:
    """Returns the errors."""
    errors = torch.empty_like(rounding.values)
    every_row = errors.new_ones(len(errors), 1, dtype=torch.bool)
    for span, runs in _panels(objective.runs):
        pulls = errors[:, : span.start] @ objective.feedback[span, : span.start].T
        for run, far in zip(runs, pulls.split([each.cols for each in runs], 1), strict=True):
            here, near = run.places, slice(span.start, run.places.start)
            feedback, values = objective.feedback[here], rounding.values[:, here]
            pull = far.addmm(errors[:, near], feedback[:, near].T)
            # The values that would best make up for all errors so far.
            shift = torch.linalg.solve_triangular(
                feedback[:, here].T, pull, upper=True, left=False, unitriangular=True
            )
            found, keep = rounding.round_columns(
                run, values + shift, feedback[:, here], objective.importance[here]
            )
            keep(every_row)
            errors[:, here] = values - found
    return errors


def _revisit_groups(rounding: Rounding, objective: GroupObjective, errors: Tensor) -> None:
    """Rounds each group again, now that all the others are known."""
    for span, runs in _panels(objective.runs):
        slopes = errors @ objective.hessian[span].T
        for run, slope in zip(runs, slopes.split([each.cols for each in runs], 1), strict=True):
            here = run.places
            hessian, values = objective.hessian[here], rounding.values[:, here]
            own = hessian[:, here]
            if not (alone := objective.alone[here.start]):
                continue
            inverse, feedback, importance = alone
            miss = slope @ inverse
            aim = values - errors[:, here] + miss
            found, keep = rounding.round_columns(run, aim, feedback, importance)
            new_miss = aim - found
            helps = (new_miss @ own * new_miss - miss @ own * miss).sum(1, keepdim=True) < 0
            keep(helps)
            kept = torch.where(helps, values - found, errors[:, here])
            slopes.addmm_(kept - errors[:, here], hessian[:, span])
            errors[:, here] = kept
