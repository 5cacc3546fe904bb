"""Collects each weight's Hessian, one block of the model at a time.

They wait in the workspace, as the lower half of a correlation matrix in fp16.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from greenlet import GreenletExit
from torch import Tensor, nn

from anybit.backends.cpu.memory import release_freed_memory
from anybit.progress import progress
from anybit.quantization.calibration.sources import writes_text
from anybit.quantization.plan import Target
from anybit.quantization.statistics.blockwise import run_blockwise
from anybit.quantization.statistics.float32 import Float32Run
from anybit.quantization.statistics.outer_sum import OuterSum
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.statistics.sensitivity import Sensitivity
from anybit.quantization.workspace import Tensors, Workspace

_HEAVY = 1.5  # times the mean weight
_OUTLYING = 25  # times the median square of an input


class TokenWeights:
    """How much each token counts in one Hessian.

    A measured token counts by the size of its gradient. By the square, a fit would learn a few
    tokens by heart. The sum stays that of the squares: to keep the Hessian's trace instead would
    let one token with huge inputs, such as an attention sink, make all others look unimportant.

    Most tokens weigh about the same, and those without a gradient stand for these. The few heavy
    ones, such as a text's first, are known only where they were measured, so there they count for
    the unmeasured ones too. With a quarter measured, the fit is as good as with all.
    """

    def __init__(self, sensitivity: Sensitivity) -> None:
        calls = sensitivity.token_weights
        squares = torch.cat([each for _, each in calls] or [torch.ones(0, device="cpu")])
        weights = torch.ones_like(squares)
        if sensitivity.is_known:
            weights = squares.sqrt() * (squares.sum() / squares.sqrt().sum()).nan_to_num(1)
        usual = weights.clamp(max=_HEAVY * weights.mean())
        self._unmeasured = float(usual.mean().nan_to_num(1)) / sensitivity.multiple
        weights = weights - usual * (1 - 1 / sensitivity.multiple)
        self._measured: dict[int, list[Tensor]] = defaultdict(list)
        for (batch, _), own in zip(calls, weights.split([len(w) for _, w in calls]), strict=True):
            self._measured[batch].append(own)

    def take(self, batch: int, x: Tensor) -> Tensor:
        """For that batch's next product, whose input is x: [tokens, cols]."""
        if awaited := self._measured[batch]:
            if len(weights := awaited.pop(0)) == len(x):  # or a router chose otherwise this time
                return weights.to(x.device)
            return weights.mean().nan_to_num().to(x.device).expand(len(x))
        # An attention sink's input is huge just where its gradient is tiny.
        squares = torch.linalg.vector_norm(x, dim=1).square()
        limit = _OUTLYING * squares.median() if len(x) else 0
        return torch.where(squares > limit, limit / squares, 1) * self._unmeasured


class _Collector(Float32Run):
    def __init__(
        self,
        model: nn.Module,
        proxy: ProxyModel,
        wanted: Mapping[str, Sensitivity],
        on_work: Callable[[int], object],
    ) -> None:
        super().__init__(model, proxy.targets, proxy.matrix)
        self._wanted, self._on_work = wanted, on_work
        self._sums: dict[str, tuple[OuterSum, TokenWeights]] = {}
        self._batch = 0
        # How many of each weight's measured products are still to come.
        self._left = {key: len(each.calls) for key, each in wanted.items()}
        self._measured = {key: {at for at, _ in each.calls} for key, each in wanted.items()}
        self._last = last_product(model, proxy.targets)

    def switch_to(self, batch: int) -> None:
        self._batch = batch

    def multiply(self, target: Target, x: Tensor) -> Tensor:
        if (key := target.key) in self._left:
            flat = x.reshape(-1, x.shape[-1])
            if key not in self._sums:
                self._sums[key] = OuterSum(x.shape[-1], x.device), TokenWeights(self._wanted[key])
            total, weights = self._sums[key]
            total.add(flat, weights.take(self._batch, flat))
            self._left[key] -= self._batch in self._measured[key]
            self._on_work(target.parameter.numel())
        if target is self._last:
            raise GreenletExit  # which ends this batch
        return super().multiply(target, x)

    def has_seen_all(self, key: str) -> bool:
        return self._left[key] <= 0 and key in self._sums

    def take(self, target: Target) -> Tensors:
        del self._left[target.key]
        total, _ = self._sums.pop(target.key, (None, None))
        sensitivity = self._wanted[target.key]
        lookups = sensitivity.lookups if sensitivity.is_known else None
        if total is None and lookups is None:
            return {}
        return _stored(total or OuterSum(target.shape[1], self.device), lookups)


def last_product(model: nn.Module, targets: Sequence[Target]) -> Target | None:
    """A causal model's head, whose logits a Hessian does not need."""
    head = model.get_output_embeddings() if writes_text(model) else None  # type: ignore[operator]
    return next((each for each in targets if head in each.layers.values()), None)


def _stored(total: OuterSum, lookups: Tensor | None) -> Tensors:
    """Empty if it is of no use."""
    panels = total.panels()
    if lookups is not None:
        for panel in panels:
            rows, end = panel.shape
            panel += lookups[end - rows : end, :end].to(panel)
    roots = torch.cat([panel[:, -len(panel) :].diagonal() for panel in panels]).sqrt()
    if not (roots.isfinite().all() and roots.any()):
        return {}
    inverses, stored = torch.where(roots > 0, 1 / roots, 0), {"roots": roots}
    for panel in panels:
        rows, end = panel.shape
        if not panel.mul_(inverses[end - rows : end, None]).mul_(inverses[:end]).sum().isfinite():
            return {}
        stored[str(end)] = panel.half()
    return stored


def collect_hessians(
    model: nn.Module,
    proxy: ProxyModel,
    batches: Sequence[Any],
    sensitivities: Mapping[str, Sensitivity],
) -> None:
    """`batches` begin with those that `sensitivities` were measured on."""
    workspace = proxy.workspace
    todo = {at: each for at, each in enumerate(proxy.targets) if not workspace.has(_step(at))}
    if not todo:
        return
    wanted = {target.key: sensitivities[target.key] for target in todo.values()}
    total = sum(
        round(len(wanted[each.key].calls) * wanted[each.key].multiple) * each.parameter.numel()
        for each in todo.values()
    )
    with progress("Collecting Hessians", total) as bar:
        collector = _Collector(model, proxy, wanted, bar.update)

        def store(indices: list[int]) -> None:
            for at in indices:
                workspace.store(_step(at), collector.take(todo.pop(at)))
            release_freed_memory()

        def store_finished() -> None:
            store([at for at, target in todo.items() if collector.has_seen_all(target.key)])

        run_blockwise(collector, batches, collector.switch_to, store_finished)
        store(list(todo))


def load_hessian(index: int, device: torch.device, workspace: Workspace) -> Tensor | None:
    """Of the target at that index, or None if the calibration never reached it."""
    stored = workspace.read(_step(index))
    if not stored:
        return None
    roots = stored["roots"].to(device)
    hessian = roots.new_empty(len(roots), len(roots))
    for panel in (stored[name] for name in stored if name != "roots"):
        rows, end = panel.shape
        hessian[end - rows : end, :end] = panel
        hessian[: end - rows, end - rows : end] = panel[:, : end - rows].T
    return hessian.mul_(roots).mul_(roots[:, None])


def _step(index: int) -> str:
    return f"hessian-{index}"
