"""Measures the mean square of each column's input, by running the model."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from anybit.quantization.plan import Target

_CHUNK_WEIGHTS = 2**24
_DESCRIBE = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point}
_DESCRIBE |= {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "device", "requires_grad")
}


class _Observer(TorchFunctionMode):
    """Runs a model in fp32 without changing it, with one weight at a time read and widened.

    Half precision would be less exact and, on most CPUs, many times slower.
    """

    def __init__(
        self, model: nn.Module, targets: Sequence[Target], on_layer: Callable[[], object]
    ) -> None:
        super().__init__()
        self.targets = {id(target.parameter): target for target in targets}
        self.state = {
            id(each)
            for each in chain(model.parameters(), model.buffers())
            if each.is_floating_point()
        }
        self.on_layer = on_layer
        self.squares: dict[str, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIBE:
            return func(*args, **kwargs)
        if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return torch.float32 if id(args[0]) in self.state else func(*args)
        if len(args) > 1 and (target := self.targets.get(id(args[1]))):
            if func is functional.embedding:
                return func(args[0], target.read()).float()
            if func is functional.linear:
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                return self._multiply(target, args[0], target.read(), bias)
        if func is torch.addmm and (target := self.targets.get(id(args[-1]))) and target.transposed:
            return self._multiply(target, args[1], target.read().T, args[0])
        args, kwargs = tree_map_only(Tensor, self._widened, (args, kwargs))
        return func(*args, **kwargs)

    def _widened(self, tensor: Tensor) -> Tensor:
        if target := self.targets.get(id(tensor)):
            return target.read().float()
        return tensor.float() if id(tensor) in self.state else tensor

    def _multiply(self, target: Target, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.float()
        squares = x.reshape(-1, x.shape[-1]).square().sum(0).cpu().double()
        self.on_layer()
        self.squares[target.key] = squares + self.squares.get(target.key, 0)
        y = x.new_empty(*x.shape[:-1], len(weight))
        step = max(1, _CHUNK_WEIGHTS // x.shape[-1])
        for row in range(0, len(weight), step):
            y[..., row : row + step] = x @ weight[row : row + step].float().T
        return y if bias is None else y.add_(bias)


def measure_importance(
    model: nn.Module,
    targets: Sequence[Target],
    batches: Iterable[Any],
    on_layer: Callable[[], object],
) -> dict[str, Tensor]:
    """By the target's key, up to a factor. A layer that the batches never reach has no entry."""
    modes = [(module, module.training) for module in model.modules()]
    observer = _Observer(model, targets, on_layer)
    model.eval()
    try:
        for batch in batches:
            inputs = tree_map_only(
                Tensor, _widened_input, dict(batch) if isinstance(batch, Mapping) else batch
            )
            with torch.no_grad(), torch.autocast("cpu", enabled=False), observer:
                if isinstance(inputs, dict):
                    model(**inputs)
                else:
                    model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    finally:
        for module, training in modes:
            module.training = training
    finite = {key: each for key, each in observer.squares.items() if each.isfinite().all()}
    if spoilt := [key for key in observer.squares if key not in finite]:
        warnings.warn(
            f"Calibration gave NaN or infinite inputs to {spoilt[0]} and {len(spoilt) - 1} more, "
            "so their fit is unweighted.",
            stacklevel=2,
        )
    return finite


def _widened_input(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
