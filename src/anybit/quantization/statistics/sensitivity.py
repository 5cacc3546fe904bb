"""Runs the calibration forward and back, to learn which tokens, rows and columns matter.

With labels drawn from the model's own predictions, the squared gradient estimates the curvature of
the KL divergence. An error E in a weight then adds about

    sum(row_shares[row] * E[row] @ hessian @ E[row]) / 2

where the Hessian sums each token's `outer(x, x)`, weighted by the size of the gradient at the
layer's output (GuidedQuant; Kim et al., 2025). For a lookup it sums `outer(gradient, gradient)`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anybit.backends.cpu.memory import release_freed_memory
from anybit.progress import progress
from anybit.quantization.calibration.windows import Openings
from anybit.quantization.plan import Target
from anybit.quantization.rounding.row_feedback import block_size, may_gain, output_covariance
from anybit.quantization.statistics.float32 import in_cache_slices, prediction, product, unpadded
from anybit.quantization.statistics.gradients import GradientRun, OnGradient
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.statistics.scratch import Sums

_STEP = "sensitivity"
_BATCHES_BETWEEN_SAVES = 4


@dataclass(frozen=True)
class Sensitivity:
    """Of one weight. Each part is read when it is asked for. Sums are means over predictions."""

    _target: Target
    _sums: Sums
    _predictions: float
    # All of the calibration's tokens, over those whose gradients were measured.
    multiple: float = 1

    @property
    def row_shares(self) -> Tensor:
        """[rows], summing to 1."""
        rows = self._vector("rows", self._target.shape[0])
        is_usable = 0 < rows.sum() < torch.inf
        return rows / rows.sum() if is_usable else torch.full_like(rows, 1 / len(rows))

    @property
    def columns(self) -> Tensor:
        """[cols], the Hessian's diagonal; zero where no gradient came."""
        return self._vector("columns", self._target.shape[1]) / self._predictions

    @property
    def calls(self) -> list[list[int]]:
        """For each of the weight's products in order, its batch and its number of tokens."""
        calls = self._get("calls")
        return [] if calls is None else calls.tolist()

    @property
    def token_weights(self) -> list[tuple[int, Tensor]]:
        """For each product in order, with its batch."""
        if (weights := self._get("tokens")) is None:
            return []
        batches, sizes = zip(*self.calls, strict=True)
        return list(zip(batches, (weights / self._predictions).split(sizes), strict=True))

    @property
    def lookups(self) -> Tensor | None:
        """[cols, cols], the part of the Hessian that they give."""
        lookups = self._get("lookups")
        return None if lookups is None else lookups / self._predictions

    @property
    def outputs(self) -> Tensor | None:
        """For `plan_row_feedback`, from the even and the odd batches."""
        even, odd = self._get("outputs 0"), self._get("outputs 1")
        if even is None or odd is None or f"{self._target.key} lookups" in self._sums:
            return None
        return torch.stack([even, odd])

    @property
    def tokens(self) -> int:
        """That the Hessian sums over."""
        return round(self.multiple * sum(size for _, size in self.calls))

    @property
    def is_known(self) -> bool:
        columns = self.columns
        return bool(columns.isfinite().all() and columns.any())

    def _get(self, name: str) -> Tensor | None:
        return self._sums.get(f"{self._target.key} {name}")

    def _vector(self, name: str, size: int) -> Tensor:
        found = self._get(name)
        return torch.zeros(size, dtype=torch.float32, device="cpu") if found is None else found


class _SensitivityRun(GradientRun):
    def __init__(
        self, model: nn.Module, targets: Sequence[Target], proxy: ProxyModel | None, tokens: int
    ) -> None:
        super().__init__(
            model,
            targets,
            proxy.matrix if proxy else Target.matrix,
            proxy.pass_back if proxy else lambda target, y: product(y, target.matrix().T),
            # A model that is in memory already takes more of it with each block.
            offload=any(target.load for target in targets),
        )
        self.sums = Sums()
        self._blocks = {
            each.key: block_size(each, tokens) for each in targets if proxy and may_gain(each)
        }
        self._calls: list[tuple[str, Tensor]] = []  # of this batch, with their token weights
        self._index = 0

    def measure(self, batch: Any, index: int) -> None:
        self._index = index
        with self.running(gradients=True):
            output, are_logits = prediction(self.forward(batch))
        if output is not None:
            release_freed_memory()  # since the logits' copies make the peak
            random = torch.Generator().manual_seed(index)
            gradient = _sampled_gradient(output.detach(), are_logits, random)
            counted = unpadded(batch, output) * (batch.share if isinstance(batch, Openings) else 1)
            self.backward(output, gradient.mul_(counted.sqrt()))
            self.sums.add("predictions", counted.sum()[None])
        for key, weights in self._calls:
            self.sums.append(f"{key} tokens", weights)
            self.sums.append(f"{key} calls", torch.tensor([[index, len(weights)]], device="cpu"))
        self._calls.clear()

    def on_lookup(self, target: Target) -> OnGradient:
        return partial(self._add_lookup, target)

    def on_product(self, target: Target, tokens: int) -> OnGradient:
        weights = torch.zeros(tokens, dtype=torch.float32, device="cpu")
        self._calls.append((target.key, weights))
        return partial(self._add_product, target.key, weights)

    def _add_product(self, key: str, weights: Tensor, x: Tensor, gradient: Tensor) -> None:
        columns, rows = x.new_zeros(x.shape[1]), x.new_zeros(gradient.shape[1])
        for some in in_cache_slices(len(x), max(len(rows), len(columns)), x.device):
            squares, inputs = gradient[some].square(), x[some].square()
            weights[some] = sizes = squares.sum(1)
            columns.addmv_(inputs.T, sizes)
            rows.addmv_(squares.T, inputs.sum(1))
        self.sums.add(f"{key} columns", columns)
        self.sums.add(f"{key} rows", rows)
        if key in self._blocks:
            covariance = output_covariance(gradient, self._blocks[key])
            self.sums.add(f"{key} outputs {self._index % 2}", covariance)

    def _add_lookup(self, target: Target, indices: Tensor, gradient: Tensor) -> None:
        squares = gradient.square()
        rows = squares.new_zeros(target.shape[0]).index_add_(0, indices, squares.sum(1))
        self.sums.add(f"{target.key} columns", squares.sum(0))
        self.sums.add(f"{target.key} rows", rows)
        self.sums.add(f"{target.key} lookups", gradient.T @ gradient)


def measure_sensitivity(
    model: nn.Module,
    targets: Sequence[Target],
    batches: Sequence[Any],
    proxy: ProxyModel | None = None,
    unmeasured: int = 0,
) -> dict[str, Sensitivity]:
    """With a proxy it runs on that, and can resume. Hessians will see `unmeasured` more batches."""
    run = _SensitivityRun(model, targets, proxy, sum(map(_count_tokens, batches)))
    sums, workspace = run.sums, proxy.workspace if proxy else None
    if workspace and workspace.has(_STEP):
        for name, stored in workspace.read(_STEP).items():
            sums.add(name, stored)
    done = int(sums.get("batches", 0))
    with progress("Measuring sensitivity", len(batches), done) as bar:
        for count, batch in enumerate(batches[done:], done + 1):
            run.measure(batch, count - 1)
            sums.add("batches", torch.tensor([1], device="cpu"))
            if workspace and (count % _BATCHES_BETWEEN_SAVES == 0 or count == len(batches)):
                workspace.store(_STEP, sums)
            release_freed_memory()
            bar.update()
    predictions = max(float(sums.get("predictions", 1)), 1)
    multiple = 1 + unmeasured / max(len(batches), 1)
    return {target.key: Sensitivity(target, sums, predictions, multiple) for target in targets}


def _count_tokens(batch: Any) -> int:
    """Without its padding. Zero for a batch that is no text."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return int(unpadded(batch, ids[..., None]).sum()) if isinstance(ids, Tensor) else 0


def _sampled_gradient(output: Tensor, are_logits: bool, random: torch.Generator) -> Tensor:
    """Of the cross-entropy with sampled labels, or of the squared error with a noisy target."""
    if not are_logits:
        return torch.randn(output.shape, generator=random, device="cpu").to(output)
    logits = output.reshape(-1, output.shape[-1])
    draws = torch.rand(len(logits), 1, generator=random, device="cpu").to(output)
    gradient = torch.empty_like(logits)
    for some in in_cache_slices(len(logits), logits.shape[1], logits.device):
        chances = logits[some].softmax(-1)
        totals = chances.cumsum(-1)
        labels = torch.searchsorted(totals, draws[some] * totals[:, -1:])
        labels.clamp_(max=logits.shape[1] - 1)
        gradient[some] = chances.scatter_add_(1, labels, -torch.ones_like(draws[some]))
    return gradient.view(output.shape)
