"""Collects each weight's Hessian, one block of the model at a time.

They wait in the workspace, as the lower half of a correlation matrix in fp16.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anybit.backends.cpu.memory import release_freed_memory
from anybit.progress import progress
from anybit.quantization.plan import Target
from anybit.quantization.statistics.blockwise import run_in_stages
from anybit.quantization.statistics.float32 import Float32Run, for_statistics
from anybit.quantization.statistics.proxy_model import RoughCopy
from anybit.quantization.statistics.sensitivity import Sensitivity
from anybit.quantization.workspace import Tensors, Workspace
from anybit.tensor import QuantizedTensor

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
        for panel in (
            self.panels if sensitivity.is_known and sensitivity.lookups is not None else ()
        ):
            rows, end = panel.shape
            panel += sensitivity.lookups[end - rows : end, :end].to(panel)  # type: ignore[index]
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
        targets: Sequence[Target],
        stand_ins: Mapping[str, QuantizedTensor],
        sensitivities: Mapping[str, Sensitivity],
        wanted: set[str],
        on_work: Callable[[int], object],
    ) -> None:
        super().__init__(model, targets, stand_ins)
        self.wanted, self.on_work = wanted, on_work
        self.sums: dict[str, _Sum] = {}
        self.batch = 0
        # By key and batch, the token weights of each product that is still to come.
        self.awaited: dict[str, dict[int, list[Tensor]]] = {key: {} for key in sensitivities}
        for key, sensitivity in sensitivities.items():
            for batch, weights in _flattened(sensitivity):
                self.awaited[key].setdefault(batch, []).append(weights)

    def switch_to(self, batch: int) -> None:
        self.batch = batch

    def multiply(self, target: Target, x: Tensor) -> Tensor:
        key, flat = target.key, x.reshape(-1, x.shape[-1])
        awaited = self.awaited[key].get(self.batch)
        weights = awaited.pop(0).to(x.device) if awaited else None
        if key in self.wanted and weights is not None:
            if len(weights) != len(flat):  # a router chose otherwise this time
                weights = weights.mean().nan_to_num().expand(len(flat))
            if key not in self.sums:
                self.sums[key] = _Sum(flat.shape[1], flat.device)
            self.sums[key].add(flat * weights.sqrt()[:, None])
        self.on_work(target.parameter.numel())
        return super().multiply(target, x)

    def has_seen_all(self, key: str) -> bool:
        return not any(self.awaited[key].values())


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
    rough: RoughCopy,
    batches: Sequence[Any],
    sensitivities: Mapping[str, Sensitivity],
) -> None:
    targets, workspace = rough.targets, rough.workspace
    todo = {target.key: at for at, target in enumerate(targets) if not workspace.has(_step(at))}
    if not todo:
        return
    total = sum(
        len(sensitivities[each.key].token_weights) * each.parameter.numel() for each in targets
    )
    with progress("Calibrating", total) as bar:
        collector = _Collector(
            model, targets, rough.weights(), sensitivities, set(todo), bar.update
        )

        def store(keys: list[str]) -> None:
            for key in keys:
                at = todo.pop(key)
                found = collector.sums.pop(key, None) or _Sum(
                    targets[at].spec().cols, collector.device
                )
                workspace.store(_step(at), found.stored(sensitivities[key]))
                collector.wanted.remove(key)
            release_freed_memory()

        def store_finished() -> None:
            store(list(filter(collector.has_seen_all, todo)))

        run_in_stages(collector, batches, collector.switch_to, store_finished)
        store(list(todo))


def load_hessian(index: int, device: torch.device, workspace: Workspace) -> Tensor | None:
    """Of the target at that index, or None if the calibration never reached it."""
    stored = workspace.require(_step(index))
    if not stored:
        return None
    roots = stored.pop("roots").to(device)
    hessian = roots.new_empty(len(roots), len(roots))
    for panel in stored.values():
        rows, end = panel.shape
        hessian[end - rows : end, :end] = panel
        hessian[: end - rows, end - rows : end] = panel[:, : end - rows].T
    return hessian.mul_(roots).mul_(roots[:, None])


def _step(index: int) -> str:
    return f"hessian-{index}"


def _diagonal(panel: Tensor) -> Tensor:
    return panel[:, -len(panel) :].diagonal()
