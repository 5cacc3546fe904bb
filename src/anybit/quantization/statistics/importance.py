"""Measures the mean square of each column's input, by running the model."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from anybit.quantization.plan import Target
from anybit.quantization.statistics.float32 import Float32Run, unpadded


def measure_importance(
    model: nn.Module,
    targets: Sequence[Target],
    batches: Iterable[Any],
    on_layer: Callable[[], object],
) -> dict[str, Tensor]:
    """By the target's key, up to a factor. A layer that the batches never reach has no entry."""
    squares: dict[str, Tensor] = {}

    class Observer(Float32Run):
        def multiply(self, target: Target, x: Tensor) -> Tensor:
            added = (x * unpadded(batch, x)).reshape(-1, x.shape[-1]).square().sum(0).cpu().double()
            squares[target.key] = added + squares.get(target.key, 0)
            on_layer()
            return super().multiply(target, x)

    run = Observer(model, targets)
    with run.running():
        for batch in batches:
            run.forward(batch)
    finite = {key: each for key, each in squares.items() if each.isfinite().all()}
    if spoilt := [key for key in squares if key not in finite]:
        warnings.warn(
            f"Calibration gave NaN or infinite inputs to {spoilt[0]} and {len(spoilt) - 1} more, "
            "so their fit is unweighted.",
            stacklevel=2,
        )
    return finite
