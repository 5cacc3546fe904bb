"""Collects each weight's Hessian, one block of the model at a time.

They wait in the workspace, as the lower half of a correlation matrix in fp16.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from greenlet import GreenletExit
from torch import Tensor, nn

from anybit.backends.cpu.memory import release_freed_memory
from anybit.progress import progress
from anybit.quantization.plan import Target
from anybit.quantization.statistics.blockwise import run_blockwise
from anybit.quantization.statistics.float32 import Float32Run, for_statistics
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.statistics.sensitivity import Sensitivity
from anybit.quantization.workspace import Tensors, Workspace

_PANEL = 192  # rows of the Hessian that one product adds to


class _Sum:
    """One weight's `outer(x, x)`, below the diagonal."""

    def __init__(self, cols: int, device: torch.device) -> None:
        self.panels = [
            torch.zeros(
                min(_PANEL, cols - start),
                min(start + _PANEL, cols),
                dtype=torch.float32,
                device=device,
            )
            for start in range(0, cols, _PANEL)
        ]

    def add(self, x: Tensor) -> None:
        x = for_statistics(x)
        for panel in self.panels:
            rows, end = panel.shape
            panel += x[:, end - rows : end].T @ x[:, :end]

    def stored(self, sensitivity: Sensitivity) -> Tensors:
        """Empty if it is of no use."""
        if sensitivity.is_known and (lookups := sensitivity.lookups) is not None:
            for panel in self.panels:
                rows, end = panel.shape
                panel += lookups[end - rows : end, :end].to(panel)
        roots = torch.cat([_diagonal(panel) for panel in self.panels]).sqrt()
        if not (roots.isfinite().all() and roots.any()):
            return {}
        inverses, stored = torch.where(roots > 0, 1 / roots, 0), {"roots": roots}
        for panel in self.panels:
            rows, end = panel.shape
            stored[str(end)] = (panel * inverses[end - rows : end, None] * inverses[:end]).half()
        return stored if all(each.isfinite().all() for each in stored.values()) else {}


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
        self._sums: dict[str, _Sum] = {}
        self._batch = 0
        # How many products are still to come, for each weight and for each batch.
        self._left = {key: len(each.calls) for key, each in wanted.items()}
        self._left_in_batch = Counter(at for each in wanted.values() for at, _ in each.calls)
        # Their token weights, by batch, for the weights that have been reached.
        self._awaited: dict[str, dict[int, list[Tensor]]] = {}

    def switch_to(self, batch: int) -> None:
        self._batch = batch

    def multiply(self, target: Target, x: Tensor) -> Tensor:
        if self._left.get(target.key):
            self._add(target, x.reshape(-1, x.shape[-1]))
        if not self._left_in_batch[self._batch]:
            raise GreenletExit  # which ends this batch, and saves the product with the head
        return super().multiply(target, x)

    def has_seen_all(self, key: str) -> bool:
        return not self._left[key]

    def take(self, target: Target) -> Tensors:
        self._awaited.pop(target.key, None)
        found = self._sums.pop(target.key, None) or _Sum(target.shape[1], self.device)
        return found.stored(self._wanted[target.key])

    def _add(self, target: Target, x: Tensor) -> None:
        if (key := target.key) not in self._awaited:
            self._sums[key], self._awaited[key] = _Sum(x.shape[1], x.device), defaultdict(list)
            for batch, weights in _flattened(self._wanted[key]):
                self._awaited[key][batch].append(weights)
        if not (awaited := self._awaited[key][self._batch]):
            return
        weights = awaited.pop(0).to(x.device)
        if len(weights) != len(x):  # a router chose otherwise this time
            weights = weights.mean().nan_to_num().expand(len(x))
        self._sums[key].add(x * weights.sqrt()[:, None])
        self._left[key] -= 1
        self._left_in_batch[self._batch] -= 1
        self._on_work(target.parameter.numel())


def _flattened(sensitivity: Sensitivity) -> list[tuple[int, Tensor]]:
    """The roots of the token weights. At full strength, a fit learns a few tokens by heart.

    They keep the weights' sum. To keep the Hessian's trace instead would let one token with huge
    inputs, such as an attention sink, make all the others look unimportant.
    """
    calls = sensitivity.token_weights
    if not sensitivity.is_known:
        return [(batch, torch.ones_like(weights)) for batch, weights in calls]
    total = sum(float(weights.sum()) for _, weights in calls)
    factor = total / (sum(float(weights.sqrt().sum()) for _, weights in calls) or 1)
    return [(batch, weights.sqrt() * factor) for batch, weights in calls]


def collect_hessians(
    model: nn.Module,
    proxy: ProxyModel,
    batches: Sequence[Any],
    sensitivities: Mapping[str, Sensitivity],
) -> None:
    workspace = proxy.workspace
    todo = {at: each for at, each in enumerate(proxy.targets) if not workspace.has(_step(at))}
    if not todo:
        return
    wanted = {target.key: sensitivities[target.key] for target in todo.values()}
    total = sum(len(wanted[each.key].calls) * each.parameter.numel() for each in todo.values())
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


def _diagonal(panel: Tensor) -> Tensor:
    return panel[:, -len(panel) :].diagonal()
