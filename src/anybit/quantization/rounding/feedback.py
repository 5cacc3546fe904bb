"""Fits a matrix to the least `sum(error @ hessian @ error)` over its rows.

This is GPTQ (Frantar et al., 2023), in its LDL form, with one change. A group's scale is not fixed
beforehand: when its turn comes, each candidate scale is tried with error feedback, and the best is
kept. So groups go in order of importance, and columns in order of importance within their group.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anybit.formats.spec import Parts, Spec
from anybit.quantization.rounding.grid import Grid
from anybit.quantization.rounding.scale_search import search_group
from anybit.tensor import QuantizedTensor

_MAX_RUN = 128  # columns that one search takes
# A sampled Hessian overstates correlations, and knows little of quiet columns. Each share of
# damping has a floor, and a part that grows with the columns for each token sampled.
_SHARE_OF_OWN_DIAGONAL = 0.05, 1.2
_SHARE_OF_MEDIAN_DIAGONAL = 0.25, 1.5


@dataclass(frozen=True)
class _Run:
    """Columns that are rounded together: a group, or a part of a whole row's."""

    group: int
    places: slice  # in the order of rounding


class Objective:
    """A Hessian made ready for one size of group: damped, ordered and factored."""

    def __init__(self, hessian: Tensor, group_cols: int, tokens: int = 0) -> None:
        """hessian: [cols, cols], finite, with a positive trace, from that many tokens if known."""
        scarcity = min(len(hessian) / tokens, 2) if tokens else 0
        of_own, of_median = (
            least + slope * scarcity
            for least, slope in (_SHARE_OF_OWN_DIAGONAL, _SHARE_OF_MEDIAN_DIAGONAL)
        )
        self.doubt = of_own + of_median  # how much the diagonal alone counts, beside the whole
        diagonal = hessian.diagonal().cpu()
        groups = torch.arange(len(diagonal), device="cpu").split(group_cols)
        peaks = [float(diagonal[each].max()) for each in groups]
        self.runs: list[_Run] = []
        ordered, start = [], 0
        for group in sorted(range(len(groups)), key=lambda each: -peaks[each]):
            columns = groups[group]
            ordered.append(columns[diagonal[columns].argsort(descending=True, stable=True)])
            for run in columns.split(_MAX_RUN):
                self.runs.append(_Run(group, slice(start, start + len(run))))
                start += len(run)
        self.order = torch.cat(ordered).to(hessian.device)
        self.hessian = hessian[self.order[:, None], self.order].div_(diagonal.max())
        own = self.hessian.diagonal()
        floor = (of_median * own.median()).clamp(min=1e-4 * own.mean())
        damping = of_own * own + floor
        while True:
            own += damping
            if factors := _factor(self.hessian):
                break
            damping *= 4
        self.feedback, self.importance = factors


def _factor(hessian: Tensor) -> tuple[Tensor, Tensor] | None:
    """Unit lower triangular F and diagonal D with hessian = F.T @ D @ F, if it is positive."""
    lower, failure = torch.linalg.cholesky_ex(hessian.flip(0, 1))
    if failure.item():
        return None
    feedback = lower.T.flip(0, 1).contiguous()
    roots = feedback.diagonal().clone()
    return feedback.div_(roots[:, None]), roots.square()


def round_matrix(
    spec: Spec,
    weight: Tensor,
    objective: Objective,
    refit: bool = True,
    on_weights: Callable[[int], object] = lambda count: None,
) -> dict[str, Tensor]:
    """weight: [rows, cols], already checked. Returns its parts."""
    parts = spec.empty_parts(weight.device)
    for some in spec.row_chunks(2**22 if weight.is_cpu else 2**26):
        values = weight.detach()[some].float().contiguous()
        rows = _Rows(replace(spec, rows=len(values)), values, objective)
        rows.round()
        if refit:
            rows.refit_tables()
            rows.revisit_groups()
        for name, found in rows.parts().items():
            spec.select_rows(parts, some)[name].copy_(found)
        on_weights(values.numel())
    return parts


def dequantized(spec: Spec, parts: Parts) -> Tensor:
    device = parts["codes"].device
    return QuantizedTensor._from_parts(spec, parts, torch.float32, device).dequantize()


class _Rows:
    """Values, errors and codes are in the grid's units, and in the order of rounding."""

    def __init__(self, spec: Spec, weights: Tensor, objective: Objective) -> None:
        self.objective, self.restore = objective, objective.order.argsort()
        self.grid = Grid.for_rows(spec, weights, objective.importance[self.restore])
        self.values = (weights / self.grid.units)[:, objective.order]
        self.errors = self.values.clone()
        self.is_scale_free = spec.group_cols <= _MAX_RUN
        if not self.is_scale_free:
            self._choose_row_scales()

    def round(self) -> None:
        for run in self.objective.runs:
            here, done = run.places, slice(run.places.start)
            feedback = self.objective.feedback[here]
            pull = self.errors[:, done] @ feedback[:, done].T
            # The values that would best make up for all errors so far.
            shift = torch.linalg.solve_triangular(
                feedback[:, here].T, pull, upper=True, left=False, unitriangular=True
            )
            aim = self.values[:, here] + shift
            found = self._search(run, aim, feedback[:, here], self.objective.importance[here])
            self._keep(run, *found, torch.ones_like(found[1], dtype=torch.bool))

    def refit_tables(self) -> None:
        """A Newton step for each entry, kept in the rows where it helps."""
        grid, hessian = self.grid, self.objective.hessian
        if grid.spec.kind.table != "learned" or grid.tables is None:
            return
        tables, codes = grid.tables, grid.codes.long()
        scales = grid.scales[:, self.objective.order // grid.spec.group_cols]
        slopes = self.errors @ hessian
        pull = torch.zeros_like(tables).scatter_add_(1, codes, slopes * scales)
        mass = torch.zeros_like(tables).scatter_add_(1, codes, scales.square() * hessian.diagonal())
        moved = (tables + pull / (mass + 1e-20)).round_().clamp_(-64, 63)
        change = (moved - tables).gather(1, codes).mul_(scales)
        loss = torch.addmm(slopes, change, hessian, beta=-2).mul_(change).sum(1, keepdim=True)
        helps = (loss < 0) & (moved.diff(dim=1) > 0).all(1, keepdim=True)
        grid.tables = torch.where(helps, moved, tables)
        self.errors -= change.mul_(helps)

    def revisit_groups(self) -> None:
        """Searches each group's scale and codes again, now that all the others are known."""
        for run in self.objective.runs:
            here = run.places
            hessian = self.objective.hessian[here]
            own = hessian[:, here]
            if not (factors := _factor(own)):
                continue
            miss = torch.linalg.solve(own, self.errors @ hessian.T, left=False)
            aim = self.values[:, here] - self.errors[:, here] + miss
            found = self._search(run, aim, *factors)
            new_miss = aim - self.grid.values(*found)
            loss = (new_miss @ own * new_miss - miss @ own * miss).sum(1, keepdim=True)
            self._keep(run, *found, loss < 0)

    def parts(self) -> dict[str, Tensor]:
        return replace(self.grid, codes=self.grid.codes[:, self.restore]).parts()

    def _search(
        self, run: _Run, aim: Tensor, feedback: Tensor, importance: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grid = self.grid
        scales, offsets = (
            grid.candidates(aim) if self.is_scale_free else (grid.scales, grid.offsets)
        )
        shifts = None if grid.offset_steps is None else offsets * grid.offset_steps
        bits = grid.spec.kind.bits
        choices, codes = search_group(aim, feedback, importance, bits, grid.tables, scales, shifts)
        return codes, scales.gather(1, choices[:, None]), offsets.gather(1, choices[:, None])

    def _keep(
        self, run: _Run, codes: Tensor, scales: Tensor, offsets: Tensor, rows: Tensor
    ) -> None:
        grid, group, here = self.grid, slice(run.group, run.group + 1), run.places
        errors = self.values[:, here] - grid.values(codes, scales, offsets)
        for stored, found in (
            (grid.codes[:, here], codes),
            (grid.scales[:, group], scales),
            (grid.offsets[:, group], offsets),
            (self.errors[:, here], errors),
        ):
            stored.copy_(torch.where(rows, found, stored))

    def _choose_row_scales(self) -> None:
        """A group too long for one search takes the scale that is best without feedback."""
        grid = self.grid
        losses, (scales, offsets) = [], grid.candidates(self.values)
        bounds = (grid.levels[:, 1:] + grid.levels[:, :-1]) / 2
        for scale, offset in zip(scales.split(1, 1), offsets.split(1, 1), strict=True):
            shift = 0 if grid.offset_steps is None else offset * grid.offset_steps
            codes = torch.searchsorted(bounds, (self.values - shift) / scale.where(scale != 0, 1))
            losses.append(
                (self.values - grid.values(codes, scale, offset)).square()
                @ self.objective.importance
            )
        best = torch.stack(losses, 1).argmin(1, keepdim=True)
        grid.scales, grid.offsets = scales.gather(1, best), offsets.gather(1, best)
