"""Measures the mean square of each column's input, by running the model."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from anybit.quantization.plan import Target
from anybit.quantization.statistics.float32 import Float32Run, unpadded
from anybit.quantization.statistics.scratch import Sums


def measure_importance(
    model: nn.Module,
    targets: Sequence[Target],
    batches: Iterable[Any],
    on_layer: Callable[[], object],
) -> Mapping[str, Tensor]:
    """By the target's key, up to a factor. A layer that the batches never reach has no entry."""
    squares = Sums()

    class Observer(Float32Run):
        def multiply(self, target: Target, x: Tensor) -> Tensor:
            added = (x * unpadded(batch, x)).reshape(-1, x.shape[-1]).square().sum(0).cpu().double()
            squares.add(target.key, added)
            on_layer()
            return super().multiply(target, x)

    run = Observer(model, targets)
    with run.running():
        for batch in batches:
            run.forward(batch)
    if spoilt := [key for key, each in squares.items() if not each.isfinite().all()]:
        for key in spoilt:
            del squares[key]
        warnings.warn(
            f"Calibration gave NaN or infinite inputs to {spoilt[0]} and {len(spoilt) - 1} more, "
            "so their fit is unweighted.",
            stacklevel=2,
        )
    return squares
