"""Sizes the KV cache, and fills in the limits that follow from it."""

from collections.abc import Sequence
from dataclasses import replace

from anybit.accelerator.host import free_address_space
from anybit.engine.config import EngineConfig
from anybit.engine.model import Model
from anybit.errors import InputError
from anybit.ir.step import PAGE_TOKENS, Capacity

# Unless the user sized the cache, it grows to keep at most this much of finished requests.
_IDLE_BYTES = 2**26


def count_pages(config: EngineConfig, models: Sequence[Model], neighbours: int = 1) -> int:
    """`neighbours` counts the ranks on this device, this one included."""
    context = models[0].context
    for name in ("max_seq_len", "max_input_len"):
        if (getattr(config, name) or 0) > context:
            raise InputError(
                f"{name} is {getattr(config, name):,}, past the context of {context:,} that the "
                "engine runs this model at."
            )
    page = sum(each.page_bytes(config) for each in models)
    weights = sum(each.weight_bytes for each in models)
    spare = models[0].placement.spare_memory(weights * neighbours) // neighbours
    if models[0].placement.device.type == "cpu":  # under `ulimit -v`, unused pages count too
        spare = min(spare, free_address_space())
    pages = min(
        (config.kv_cache_bytes or spare // 2) // page,
        config.max_batch_size * -(-(config.max_seq_len or context) // PAGE_TOKENS)
        if not config.kv_cache_bytes
        else 2**31 - 1,
    )
    needed = config.max_seq_len or max(2, config.max_input_len or 0)
    if needed > pages * PAGE_TOKENS:
        raise InputError(
            f"A sequence of {needed:,} tokens needs {-(-needed // PAGE_TOKENS) * page:,} bytes of "
            "KV cache. Raise kv_cache_bytes, lower max_seq_len, or use kv_cache_dtype='int8'."
        )
    return pages


def idle_pages(config: EngineConfig, model: Model, pages: int) -> int:
    """How many may hold finished requests' prefixes."""
    if model.placement.device.type != "cpu":  # where the whole cache is committed from the start
        return pages
    return (config.kv_cache_bytes or _IDLE_BYTES) // model.page_bytes(config)


def fit_limits(config: EngineConfig, context: int, pages: int) -> tuple[EngineConfig, Capacity]:
    length = min(config.max_seq_len or context, pages * PAGE_TOKENS)
    if length < 2:
        raise InputError("max_seq_len must be at least 2: one token in, and one out.")
    filled = replace(
        config,
        max_seq_len=length,
        max_input_len=min(config.max_input_len or length, length - 1),
    )
    outputs = config.max_batch_size * (1 + config.max_draft_tokens if config.speculation else 1)
    return filled, Capacity(
        config.max_num_tokens, min(outputs, config.max_num_tokens), length, pages
    )
