"""How calibration has a model write, where the engine has no architecture of its own for it."""

from collections.abc import Collection
from typing import Any

from anybit.integrations.transformers.eager import sample_batch
from anybit.models.traced import Trace
from anybit.quantization.calibration.sampling import Samplers


def _trace(config: Any, keys: Collection[str]) -> Trace:
    from anybit.integrations.tracing.tracer import trace_model  # slow to import

    return trace_model(config, keys)


SAMPLERS = Samplers(_trace, sample_batch)
