"""Runs the calibration forward and back, to learn which tokens, rows and columns matter.

With labels drawn from the model's own predictions, the squared gradient estimates the curvature of
the KL divergence. An error E in a weight then adds about

    sum(row_shares[row] * E[row] @ hessian @ E[row]) / 2

where the Hessian sums each token's `outer(x, x)`, weighted by the size of the gradient at the
layer's output (GuidedQuant; Kim et al., 2025). For a lookup it sums `outer(gradient, gradient)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anybit.backends.cpu.memory import release_freed_memory
from anybit.progress import progress
from anybit.quantization.calibration.windows import Openings
from anybit.quantization.plan import Target
from anybit.quantization.rounding.row_feedback import may_gain, output_covariance
from anybit.quantization.statistics.float32 import prediction, unpadded
from anybit.quantization.statistics.gradients import GradientRun, OnGradient
from anybit.quantization.statistics.proxy_model import RoughCopy
from anybit.quantization.workspace import Tensors

_BATCHES_BETWEEN_SAVES = 4


@dataclass(frozen=True)
class Sensitivity:
    """Of one weight. Sums are means over the predictions."""

    row_shares: Tensor  # [rows], summing to 1
    columns: Tensor  # [cols], the Hessian's diagonal; zero where no gradient came
    token_weights: tuple[tuple[int, Tensor], ...]  # for each product in turn, with its batch
    lookups: Tensor | None  # [cols, cols], the part of the Hessian that they give
    outputs: Tensor | None  # for `plan_turns`, from the even and the odd batches

    @property
    def tokens(self) -> int:
        return sum(len(each) for _, each in self.token_weights)

    @property
    def is_known(self) -> bool:
        return bool(self.columns.isfinite().all() and self.columns.any())


class _Surveyor(GradientRun):
    def __init__(
        self, model: nn.Module, targets: Sequence[Target], rough: RoughCopy | None
    ) -> None:
        if rough:
            super().__init__(model, targets, rough.weights(), rough.transposed)
        else:
            super().__init__(model, targets, {}, lambda target: target.matrix().T)
        self._in_turns = {each.key for each in targets if rough and may_gain(each)}
        self.sums: Tensors = {}
        self.calls: dict[str, list[tuple[int, Tensor]]] = {target.key: [] for target in targets}
        self._index = 0

    def survey(self, batch: Any, index: int) -> None:
        self._index = index
        with self.running(gradients=True):
            output, are_logits = prediction(self.forward(batch))
        if output is not None:
            random = torch.Generator().manual_seed(index)
            gradient = _sampled_gradient(output.detach(), are_logits, random)
            counted = unpadded(batch, output) * (batch.share if isinstance(batch, Openings) else 1)
            self.backward(output, gradient.mul_(counted.sqrt()))
            self._add("predictions", counted.sum())

    def on_lookup(self, target: Target) -> OnGradient:
        return partial(self._add_lookup, target)

    def on_product(self, target: Target, tokens: int) -> OnGradient:
        weights = torch.zeros(tokens, dtype=torch.float32, device="cpu")
        self.calls[target.key].append((self._index, weights))
        return partial(self._add_product, target.key, weights)

    def state(self) -> Tensors:
        state = dict(self.sums)
        for key, calls in self.calls.items():
            if calls:
                state[f"{key} tokens"] = torch.cat([each for _, each in calls])
                state[f"{key} calls"] = torch.tensor([(at, len(each)) for at, each in calls])
        return state

    def restore(self, state: Tensors) -> None:
        for key in self.calls:
            if f"{key} calls" in state:
                batches, sizes = state.pop(f"{key} calls").T.tolist()
                self.calls[key] = list(
                    zip(batches, state.pop(f"{key} tokens").split(sizes), strict=True)
                )
        self.sums = state

    def result(self, target: Target) -> Sensitivity:
        key, spec, count = target.key, target.spec(), max(float(self.sums.get("predictions", 1)), 1)
        rows = self.sums.get(f"{key} rows", torch.zeros(spec.rows, device="cpu")).float()
        rows = (
            rows / rows.sum()
            if 0 < rows.sum() < torch.inf
            else torch.full_like(rows, 1 / len(rows))
        )
        columns = self.sums.get(f"{key} columns", torch.zeros(spec.cols, device="cpu")).float()
        lookups = self.sums.get(f"{key} lookups")
        return Sensitivity(
            rows,
            columns / count,
            tuple((at, each / count) for at, each in self.calls[key]),
            None if lookups is None else lookups / count,
            self.sums.get(f"{key} outputs") if lookups is None else None,
        )

    def _add_product(self, key: str, weights: Tensor, x: Tensor, gradient: Tensor) -> None:
        squares, inputs = gradient.square(), x.square()
        sizes = squares.sum(1)
        weights.copy_(sizes)
        self._add(f"{key} columns", sizes @ inputs)
        self._add(f"{key} rows", inputs.sum(1) @ squares)
        if key in self._in_turns:
            covariance = output_covariance(gradient, x.shape[1]).cpu()
            if (name := f"{key} outputs") not in self.sums:
                self.sums[name] = covariance.new_zeros(2, *covariance.shape)
            self.sums[name][self._index % 2] += covariance

    def _add_lookup(self, target: Target, indices: Tensor, gradient: Tensor) -> None:
        squares = gradient.square()
        rows = squares.new_zeros(target.spec().rows).index_add_(0, indices, squares.sum(1))
        self._add(f"{target.key} columns", squares.sum(0))
        self._add(f"{target.key} rows", rows)
        self._add(f"{target.key} lookups", gradient.T @ gradient)

    def _add(self, name: str, amount: Tensor) -> None:
        self.sums[name] = amount.cpu() + self.sums.get(name, 0)


def survey(
    model: nn.Module,
    targets: Sequence[Target],
    batches: Sequence[Any],
    rough: RoughCopy | None = None,
) -> dict[str, Sensitivity]:
    """With a rough copy it runs on that, and can resume."""
    surveyor, workspace, done = _Surveyor(model, targets, rough), rough and rough.workspace, 0
    if workspace and (state := workspace.load("survey")):
        done = int(state.pop("batches"))
        surveyor.restore(state)
    with progress("Weighing", len(batches), done) as bar:
        for count, batch in enumerate(batches[done:], done + 1):
            surveyor.survey(batch, count - 1)
            if workspace and (count % _BATCHES_BETWEEN_SAVES == 0 or count == len(batches)):
                workspace.store("survey", surveyor.state() | {"batches": torch.tensor(count)})
            release_freed_memory()
            bar.update()
    return {target.key: surveyor.result(target) for target in targets}


def _sampled_gradient(output: Tensor, are_logits: bool, random: torch.Generator) -> Tensor:
    """Of the cross-entropy with sampled labels, or of the squared error with a noisy target."""
    if not are_logits:
        return torch.randn(output.shape, generator=random, device="cpu").to(output)
    chances = output.softmax(-1)
    draws = torch.rand(*output.shape[:-1], 1, generator=random, device="cpu").to(output)
    totals = chances.cumsum(-1)
    labels = torch.searchsorted(totals, draws * totals[..., -1:]).clamp_(max=output.shape[-1] - 1)
    return chances.scatter_add_(-1, labels, -torch.ones_like(draws))
