from anybit.integrations.transformers.quantizer import (
    AnybitQuantizer,
    _load_adapter,
    _memory_footprint,
)

__all__ = ["AnybitQuantizer", "_load_adapter", "_memory_footprint"]
