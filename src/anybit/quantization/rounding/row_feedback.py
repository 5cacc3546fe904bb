"""Rounds a matrix a few rows at a time, so that later rows make up for earlier ones' errors.

An error E costs about `trace(outputs @ E @ hessian @ E.T)`, where `outputs` is the covariance of
the gradient at the layer's output (YAQA; Tseng et al., 2025). Queries and keys gain most: only a
few directions of a head change its scores. The covariance is kept for blocks of neighbouring rows.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.quantization.plan import Target
from anybit.quantization.rounding.grid import Grid, Objective, put_rows, round_matrix
from anybit.quantization.statistics.float32 import for_statistics

# Rows that correlate lie within one head, or all over the residual stream.
_BLOCK, _BLOCK_IF_WIDE, _LARGEST_BLOCK = 128, 1024, 2048
_TOKENS_FOR_A_ROW = 12  # of a block, or its covariance is mostly noise
_ATTENTION_OUTPUT = re.compile(r"(^|\.)(o_proj|out_proj|c_proj|dense|wo|o)\.weight$")
_STEPS = 16
_DAMPING = 0.5  # of the diagonal
# Of the cost without it, on unseen batches. A GPU takes as long for a step as for all rows.
_WORTHWHILE, _WORTHWHILE_ON_GPU = 0.97, 0.75
_TALLEST = 3  # rows for each column. An MLP's neurons have gradients that hardly correlate.


def may_gain(target: Target) -> bool:
    """An expert sees too few tokens, and their covariances would outweigh the model."""
    rows, cols = target.shape
    return _STEPS <= rows <= _TALLEST * cols and "experts" not in target.key.split(".")


def block_size(target: Target, tokens: int) -> int:
    """Of the covariance, when the gradients of so many tokens go into it."""
    rows, cols = target.shape
    size = _BLOCK_IF_WIDE if cols >= 2 * rows else _BLOCK
    if cols >= 2 * rows or _ATTENTION_OUTPUT.search(target.key):
        while size < _LARGEST_BLOCK and tokens >= 2 * size * _TOKENS_FOR_A_ROW:
            size *= 2
    return min(size, -(-rows // _STEPS) * _STEPS)


def output_covariance(gradient: Tensor, size: int) -> Tensor:
    """[tokens, rows] to [blocks, size, size]. A token counts by its gradient's size, not by the
    square, or a few would decide it all."""
    scaled = for_statistics(gradient * gradient.norm(dim=1, keepdim=True).add(1e-30).rsqrt())
    blocks = _in_blocks(scaled.T, size)
    return (blocks @ blocks.mT).float()


def _in_blocks(values: Tensor, size: int) -> Tensor:
    """[rows, n] to [blocks, size, n], with rows of zeros to fill the last."""
    blocks = -(-len(values) // size)
    return pad(values, (0, 0, 0, -len(values) % size)).reshape(blocks, size, values.shape[1])


@dataclass(frozen=True)
class RowFeedback:
    """Each step takes the next few rows of every block."""

    order: Tensor  # [blocks, rows]; the matrix's rows, or past its end for those that fill a block
    spread: Tensor  # [blocks, rows, rows]; from what each row's rounding adds, to the rows' errors
    cost: float  # over that of rounding all rows at once


def plan_row_feedback(halves: Tensor | None, weight: Tensor) -> RowFeedback | None:
    """`halves` are two sums of `output_covariance`, from different batches. Each is the other's
    test, and a block that fails it is rounded as if alone."""
    if halves is None or not halves.isfinite().all():
        return None
    halves = halves.float() / (float(halves.abs().max()) or 1)
    # What rounding adds to a row is in proportion to its size.
    norms = torch.cat([each.float().norm(dim=1) for each in weight.split(1024)]).cpu()
    noise = _in_blocks((norms / (float(norms.max()) or 1)).square()[:, None], halves.shape[-1])[
        ..., 0
    ]
    halves *= noise[..., None] * noise[:, None] > 0  # so that a pruned row stays zero
    order = (_diagonal(halves.sum(0)) * noise).argsort(descending=True, stable=True)
    blocks = torch.arange(len(order), device="cpu")[:, None]
    halves = halves[:, blocks[..., None], order[..., None], order[:, None]]
    noise = noise[blocks, order]
    spreads = _spread(halves.flip(0))
    alone = (_diagonal(halves) * noise).sum((0, 2))
    together = ((halves @ spreads * spreads).sum(-2) * noise).sum((0, 2))
    cost = float(torch.minimum(alone, together).sum() / alone.sum())
    if not cost < (_WORTHWHILE if weight.is_cpu else _WORTHWHILE_ON_GPU):
        return None
    spread = _spread(halves.sum(0))
    spread[together >= alone] = torch.eye(order.shape[1], dtype=spread.dtype, device="cpu")
    order += blocks * order.shape[1]
    return RowFeedback(order.to(weight.device), spread.to(weight.device), cost)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _spread(covariance: Tensor) -> Tensor:
    """Lower triangular, with an identity for each step, and `spread.T @ covariance @ spread` zero
    between steps. An identity, where rounding has left a covariance indefinite."""
    own = _diagonal(covariance)
    damping = _DAMPING * own + 1e-3 * own.mean(-1, keepdim=True) + 1e-30
    # Factored from the last row up. An inverse would need LU, which MKL gets wrong for batches
    # once torch.set_num_threads has been called.
    flipped, failures = torch.linalg.cholesky_ex((covariance + damping.diag_embed()).flip(-2, -1))
    lower = flipped.flip(-2, -1).mT
    lower[failures != 0] = torch.eye(own.shape[-1], dtype=lower.dtype, device="cpu")
    step = torch.arange(own.shape[-1], device="cpu") // (own.shape[-1] // _STEPS)
    within = lower * (step[:, None] == step)
    spread: Tensor = torch.linalg.solve_triangular(lower, within, upper=False)
    return spread


def round_with_row_feedback(
    grid: Grid,
    weight: Tensor,
    objective: Objective,
    feedback: RowFeedback | None,
    refit: bool = True,
    on_weights: Callable[[int], object] = lambda count: None,
) -> dict[str, Tensor]:
    """As `round_matrix`, which takes all rows at once where there is no `feedback`."""
    if feedback is None:
        return round_matrix(grid, weight, objective, refit, on_weights)
    parts: dict[str, Tensor] = {}
    (count, cols), step = weight.shape, feedback.order.shape[1] // _STEPS
    aims = weight.detach()[feedback.order.clamp(max=count - 1)].float()
    for start in range(0, feedback.order.shape[1], step):
        now, later = slice(start, start + step), slice(start + step, None)
        rows = feedback.order[:, now]
        exists = rows < count
        if not exists.any():
            continue
        values = aims[:, now][exists]
        found = round_matrix(grid, values, objective, refit, on_weights)
        put_rows(grid, parts, count, rows[exists], found)
        added = torch.zeros_like(aims[:, now])
        added[exists] = values - grid.decode((len(values), cols), found)
        for rest, spread, own in zip(aims[:, later], feedback.spread, added, strict=True):
            rest.addmm_(spread[later, now], own, alpha=-1)
    return parts
