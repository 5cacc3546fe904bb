"""Fits a matrix to the least `sum(error @ hessian @ error)` over its rows.

This is GPTQ (Frantar et al., 2023), in its LDL form. The grid rounds one group at a time, so groups
go in order of importance, and columns in order of importance within their group.

Two usual additions are left out. Beside error feedback, channel scales (AWQ) lower a layer's
held-out output error by 3.5% at most, and raise it by up to 16%. A factor for each matrix, to undo
the shrinkage of rounding, lowers a 1.7B model's divergence by only 0.5%.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from anybit.quantization.rounding.grid import MAX_RUN, Grid, Rounding, Run, put_rows

# A sampled Hessian overstates correlations, and knows little of quiet columns. Each share of
# damping has a floor, and a part that grows with the columns for each token sampled.
_SHARE_OF_OWN_DIAGONAL = 0.05, 1.2
_SHARE_OF_MEDIAN_DIAGONAL = 0.25, 1.5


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


def objective_for(grid: Grid, hessian: Tensor, tokens: int = 0) -> Objective:
    return Objective(grid.rotated(hessian), grid.group_cols(len(hessian)), tokens)


def round_matrix(
    grid: Grid,
    weight: Tensor,
    objective: Objective,
    refit: bool = True,
    on_weights: Callable[[int], object] = lambda count: None,
) -> dict[str, Tensor]:
    """weight: [rows, cols], already checked. Returns its parts."""
    parts: dict[str, Tensor] = {}
    importance = objective.importance[objective.order.argsort()]
    step = max(16, (2**22 if weight.is_cpu else 2**26) // weight.shape[1] // 16 * 16)
    for some in (slice(row, row + step) for row in range(0, len(weight), step)):
        values = weight.detach()[some].float().contiguous()
        rounding = grid.fit_scales(values, importance, objective.order)
        errors = _round_in_order(rounding, objective)
        if refit:
            errors -= rounding.refit_levels(errors, objective.hessian)
            _revisit_groups(rounding, objective, errors)
        put_rows(grid, parts, len(weight), some, rounding.parts())
        on_weights(values.numel())
    return parts


def _round_in_order(rounding: Rounding, objective: Objective) -> Tensor:
    """Returns the errors."""
    errors = rounding.values.clone()
    every_row = errors.new_ones(len(errors), 1, dtype=torch.bool)
    for run in objective.runs:
        here, done = run.places, slice(run.places.start)
        feedback = objective.feedback[here]
        pull = errors[:, done] @ feedback[:, done].T
        # The values that would best make up for all errors so far.
        shift = torch.linalg.solve_triangular(
            feedback[:, here].T, pull, upper=True, left=False, unitriangular=True
        )
        aim = rounding.values[:, here] + shift
        found, keep = rounding.round_columns(
            run, aim, feedback[:, here], objective.importance[here]
        )
        keep(every_row)
        errors[:, here] = rounding.values[:, here] - found
    return errors


def _revisit_groups(rounding: Rounding, objective: Objective, errors: Tensor) -> None:
    """Rounds each group again, now that all the others are known."""
    for run in objective.runs:
        here = run.places
        hessian, values = objective.hessian[here], rounding.values[:, here]
        own = hessian[:, here]
        if not (factors := _factor(own)):
            continue
        miss = torch.linalg.solve(own, errors @ hessian.T, left=False)
        aim = values - errors[:, here] + miss
        found, keep = rounding.round_columns(run, aim, *factors)
        new_miss = aim - found
        helps = (new_miss @ own * new_miss - miss @ own * miss).sum(1, keepdim=True) < 0
        keep(helps)
        errors[:, here] = torch.where(helps, values - found, errors[:, here])
