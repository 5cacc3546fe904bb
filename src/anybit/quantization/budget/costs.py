"""Estimates the KL divergence that each choice of format would add, from a sample of rows."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from anybit.formats import Scheme
from anybit.quantization.plan import Target
from anybit.quantization.rounding.feedback import Objective, dequantized, round_matrix
from anybit.quantization.rounding.row_feedback import plan_turns
from anybit.quantization.statistics.sensitivity import Sensitivity
from anybit.tensor.fit import fit

_NARROWEST = Scheme("any2", 32, False)
_MEASURED = (
    _NARROWEST,
    *(Scheme(name, 32, False) for name in ("any3", "any4", "int4", "int5", "int6")),
    *(Scheme(name, 32, True) for name in ("int4", "int5", "int6")),
)
# Longer groups lose more than they save, and serve only to reach the smallest sizes.
_LONG_GROUPS = (Scheme("int2", 128, False), Scheme("any2", 128, False), Scheme("any2", 64, False))
_INT8_OVER_INT6 = 1 / 15

CHOICES = (*_LONG_GROUPS, *_MEASURED, Scheme("int8", 32, False))  # for a budget

_SAMPLED_ROWS = 48


def estimate_costs(target: Target, sensitivity: Sensitivity, hessian: Tensor | None) -> Tensor:
    """For each of CHOICES. Given a Hessian, they are for rounding with error feedback.

    For a weight that calibration never reached, only their ratios mean anything.
    """
    weight = target.matrix()
    rows, shares = _sample_rows(weight, sensitivity)
    values = weight[rows.to(weight.device)].float()
    columns = sensitivity.columns.to(values) if sensitivity.is_known else torch.ones_like(values[0])

    def plain_cost(scheme: Scheme) -> float:
        spec = replace(target.spec(scheme), rows=len(values))
        errors = values - dequantized(spec, fit(spec, values, columns))
        return float((errors.square() @ columns).cpu().double() @ shares) / 2

    def calibrated_cost(scheme: Scheme, hessian: Tensor, objective: Objective) -> float:
        spec = replace(target.spec(scheme), rows=len(values))
        errors = values - dequantized(spec, round_matrix(spec, values, objective, refit=False))
        # On other text, error feedback gains far less than on the text that it was fitted to.
        seen, unseen = (errors @ hessian * errors).sum(1), errors.square() @ hessian.diagonal()
        losses = (seen + objective.doubt * unseen) / (1 + objective.doubt)
        return float(losses.cpu().double() @ shares) / 2

    if hessian is None:
        costs = {each: plain_cost(each) for each in _MEASURED}
    else:
        objective = Objective(hessian, 32, sensitivity.tokens)
        turns = plan_turns(sensitivity.outputs, weight)
        share = turns.cost if turns else 1
        costs = {each: share * calibrated_cost(each, hessian, objective) for each in _MEASURED}
    gain = costs[_NARROWEST] / (plain_cost(_NARROWEST) or 1)
    costs |= {each: gain * plain_cost(each) for each in _LONG_GROUPS}
    costs[CHOICES[-1]] = _INT8_OVER_INT6 * costs[Scheme("int6", 32, False)]
    return torch.tensor([costs[each] for each in CHOICES], dtype=torch.float64).nan_to_num()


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


def comparable_costs(
    targets: Sequence[Target], sensitivities: Mapping[str, Sensitivity], costs: Mapping[str, Tensor]
) -> dict[str, list[float]]:
    """A weight that calibration never reached is taken to matter as much as a typical one."""
    middle = CHOICES.index(Scheme("int4", 32, False))
    sizes = {target.key: target.parameter.numel() for target in targets}
    known = [
        float(each[middle]) / sizes[key]
        for key, each in costs.items()
        if sensitivities[key].is_known
    ]
    typical = statistics.median(known) if known else 1.0
    scaled = {}
    for key, each in costs.items():
        is_usable = sensitivities[key].is_known or not 0 < each[middle] < math.inf
        scaled[key] = (each if is_usable else each * (typical * sizes[key] / each[middle])).tolist()
    return scaled
