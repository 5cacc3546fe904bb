"""Estimates the KL divergence that each choice of format would add, from a sample of rows."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from anybit.backends.cpu.memory import release_freed_memory
from anybit.progress import progress
from anybit.quantization.budget.choices import Choice
from anybit.quantization.plan import Target
from anybit.quantization.rounding.grid import Grid, Objective, round_matrix
from anybit.quantization.rounding.row_feedback import plan_row_feedback
from anybit.quantization.statistics.hessians import load_hessian
from anybit.quantization.statistics.sensitivity import Sensitivity
from anybit.quantization.workspace import Fingerprint, Workspace

_SAMPLED_ROWS = 48
# To factor a Hessian takes the cube of its width, and feedback between such pieces gains little.
_WIDEST_PIECE, _PIECE_MULTIPLE = 2048, 256


def measure_costs(
    targets: Sequence[Target],
    choices: Mapping[str, Sequence[Choice]],
    sensitivities: Mapping[str, Sensitivity],
    workspace: Workspace | None = None,
) -> dict[str, list[float]]:
    """For the targets that have `choices`. With a workspace, from its Hessians."""
    free = {at: target for at, target in enumerate(targets) if target.key in choices}
    costs = {}
    with progress("Comparing formats", sum(each.shape[1] for each in free.values())) as bar:
        for at, target in free.items():
            own, sensitivity = choices[target.key], sensitivities[target.key]
            step = f"costs-{at}-{Fingerprint(own)}"
            if workspace is None:
                costs[target.key] = _estimate_costs(target, own, sensitivity, None)
            elif stored := workspace.load(step):
                costs[target.key] = stored["costs"]
            else:
                hessian = load_hessian(at, target.parameter.device, workspace)
                costs[target.key] = _estimate_costs(target, own, sensitivity, hessian)
                workspace.store(step, {"costs": costs[target.key]})
                del hessian
                release_freed_memory()
            bar.update(target.shape[1])
    return _comparable_costs(targets, sensitivities, costs)


def _estimate_costs(
    target: Target, choices: Sequence[Choice], sensitivity: Sensitivity, hessian: Tensor | None
) -> Tensor:
    """Given a Hessian, they are for rounding with error feedback.

    For a weight that calibration never reached, only their ratios mean anything.
    """
    weight = target.matrix()
    rows, shares = _sample_rows(weight, sensitivity)
    values, shape = weight[rows.to(weight.device)].float(), (len(rows), weight.shape[1])
    columns = sensitivity.columns.to(values) if sensitivity.is_known else torch.ones_like(values[0])

    @cache
    def plain_cost(grid: Grid) -> float:
        errors = values - grid.decode(shape, grid.fit(values, columns))
        return float((errors.square() @ columns).cpu().double() @ shares) / 2

    measured = list(dict.fromkeys(each.like or each.grid for each in choices))
    if hessian is None:
        costs = {each: plain_cost(each) for each in measured}
    else:
        losses = _losses_with_feedback(measured, weight, values, hessian, sensitivity.tokens)
        feedback = plan_row_feedback(sensitivity.outputs, weight)
        totals = losses @ shares * (feedback.cost if feedback else 1) / 2
        costs = dict(zip(measured, totals.tolist(), strict=True))

    def cost(choice: Choice) -> float:
        if choice.like is None:
            return costs[choice.grid]
        if choice.ratio is not None:
            return choice.ratio * costs[choice.like]
        return costs[choice.like] / (plain_cost(choice.like) or 1) * plain_cost(choice.grid)

    return torch.tensor(list(map(cost, choices)), dtype=torch.float64).nan_to_num()


def _losses_with_feedback(
    grids: Sequence[Grid], weight: Tensor, values: Tensor, hessian: Tensor, tokens: int
) -> Tensor:
    """[grids, rows of `values`]. A wide matrix goes in pieces, which share the tokens."""
    cols = len(hessian)
    losses = torch.zeros(len(grids), len(values), dtype=torch.float64, device="cpu")
    pieces = -(-cols // _WIDEST_PIECE)
    step = -(-cols // (pieces * _PIECE_MULTIPLE)) * _PIECE_MULTIPLE
    for here in (slice(start, start + step) for start in range(0, cols, step)):
        own, piece = hessian[here, here], values[:, here]
        if not own.diagonal().any():
            continue
        objective: Objective | None = None
        for grid, loss in zip(grids, losses, strict=True):
            objective = objective and objective.on(grid)
            objective = objective or grid.objective(weight[:, here], own, tokens // pieces)
            parts = round_matrix(grid, piece, objective, refit=False)
            errors = piece - grid.decode((len(piece), len(own)), parts)
            # On other text, error feedback gains far less than on the text that it was fitted to.
            seen, unseen = (errors @ own * errors).sum(1), errors.square() @ own.diagonal()
            loss += ((seen + objective.doubt * unseen) / (1 + objective.doubt)).cpu()
    return losses


def _sample_rows(weight: Tensor, sensitivity: Sensitivity) -> tuple[Tensor, Tensor]:
    """Rows spread evenly over their likely cost, and the share of the sum that each stands for."""
    norms = torch.cat([each.float().norm(dim=1) for each in weight.split(1024)]).cpu().double()
    shares = sensitivity.row_shares.double()
    if len(shares) <= _SAMPLED_ROWS:
        return torch.arange(len(shares), device="cpu"), shares
    chances = shares * norms.square() + 1e-300
    chances /= chances.sum()
    marks = (torch.arange(_SAMPLED_ROWS, device="cpu").double() + 0.5) / _SAMPLED_ROWS
    rows = torch.searchsorted(chances.cumsum(0), marks).clamp_(max=len(shares) - 1)
    return rows, shares[rows] / chances[rows] / _SAMPLED_ROWS


def _comparable_costs(
    targets: Sequence[Target], sensitivities: Mapping[str, Sensitivity], costs: Mapping[str, Tensor]
) -> dict[str, list[float]]:
    """A weight that calibration never reached is taken to matter as much as a typical one."""
    middles = {key: each[len(each) // 2] for key, each in costs.items()}
    sizes = {target.key: target.parameter.numel() for target in targets}
    known = [
        float(each) / sizes[key] for key, each in middles.items() if sensitivities[key].is_known
    ]
    typical = statistics.median(known) if known else 1.0
    scaled = {}
    for key, each in costs.items():
        is_usable = sensitivities[key].is_known or not 0 < middles[key] < math.inf
        scaled[key] = (each if is_usable else each * (typical * sizes[key] / middles[key])).tolist()
    return scaled
