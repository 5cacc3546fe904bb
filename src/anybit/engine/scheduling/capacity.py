"""Shares memory out between caches and recurrent states, and fills in the limits that follow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anybit.accelerator.host import free_address_space
from anybit.engine.config import EngineConfig
from anybit.engine.model import Model
from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.scheduler import Scheduler
from anybit.engine.scheduling.states import States
from anybit.engine.scheduling.windows import Windows, window_blocks
from anybit.errors import InputError
from anybit.ir.step import PAGE_TOKENS, Capacity

# Unless the user sized the cache, it grows to keep about this much of finished requests.
_IDLE_BYTES = 2**26
_IDLE_STATE_BYTES = 2**28
# Of windows and states, it keeps at least those after a system prompt, a prompt and an answer.
_LEAST_IDLE_WINDOWS = 3
_LEAST_IDLE_STATES = 12  # for several chats, since a state serves only one place in each
_MOST_IDLE = 256
_GUESSING_SEQUENCES = 4  # in a larger batch, guesses seldom pay


class Footprint(NamedTuple):
    """In bytes, but for the window."""

    budget: int
    page: int
    window_page: int = 0
    state: int = 0
    window: int = 0  # the longest


def measure(config: EngineConfig, model: Model, draft: Model | None, neighbours: int) -> Footprint:
    """`neighbours` counts the ranks on this device, this one included."""
    for name in ("max_seq_len", "max_input_len"):
        if (getattr(config, name) or 0) > model.context:
            raise InputError(
                f"{name} is {getattr(config, name):,}, past the context of {model.context:,} that "
                "the engine runs this model at."
            )
    models, placement = [model, draft] if draft else [model], model.placement
    weights = sum(each.weight_bytes for each in models)
    spare = placement.spare_memory(weights * neighbours) // neighbours
    if placement.device.type == "cpu":  # under `ulimit -v`, unused pages count too
        spare = min(spare, free_address_space())
    sliding = [each for each in model.graph.caches if each.window]
    window_page = sum(placement.program.page_bytes(each, config.kv_cache_dtype) for each in sliding)
    return Footprint(
        budget=config.kv_cache_bytes or spare // 2,
        page=sum(each.page_bytes(config) for each in models) - window_page,
        window_page=window_page,
        state=sum(4 * each.size for each in model.graph.states),
        window=max((each.window or 0 for each in sliding), default=0),
    )


def common_footprint(ranks: Sequence[Sequence[int]]) -> Footprint:
    """What fits on every rank."""
    budgets, *sizes = zip(*ranks, strict=True)
    return Footprint(min(budgets), *map(max, sizes))


def fit(
    asked: EngineConfig, context: int, sizes: Footprint, commits_lazily: bool
) -> tuple[EngineConfig, Capacity, Scheduler]:
    """Windows and states first get what one sequence needs. For more sequences, and for reuse, each
    then gets up to half of what is left.

    Where all memory is committed from the start, or the user sized it, all may hold prefixes.
    """
    budget, page, window_page, state, window = sizes
    batch, longest = asked.max_batch_size, _pages(asked.max_seq_len or context)
    one_window = min(longest, window_blocks(window, asked.max_num_tokens, PAGE_TOKENS))
    plain_pages = (budget - state) // (page + window_page) if page + window_page else longest
    if not 0 < window < (asked.max_seq_len or context) or plain_pages < one_window:
        page, window_page, window, one_window = page + window_page, 0, 0, 0  # it would never pass

    needed = asked.max_seq_len or max(2, asked.max_input_len or 0)
    least = state + one_window * window_page + _pages(needed) * page
    if least > budget:
        raise InputError(
            f"A sequence of {needed:,} tokens needs {least:,} bytes of KV cache. Raise "
            "kv_cache_bytes, lower max_seq_len, or use kv_cache_dtype='int8'."
        )
    kept_pages = max(_pages(needed), min(longest, plain_pages))
    left = budget - state - one_window * window_page - kept_pages * page

    def take(wanted: int, size: int, is_last: bool) -> int:
        nonlocal left
        count = max(0, min(wanted, left // (size if is_last else 2 * size)))
        left -= count * size
        return count

    def allocator(count: int, idle: int, size: int) -> BlockAllocator:
        is_bounded = commits_lazily and not asked.kv_cache_bytes
        return BlockAllocator(count, idle if is_bounded else count, size)

    def idle_count(usual_bytes: int, size: int, least: int) -> int:
        return min(max((asked.kv_cache_bytes or usual_bytes) // size, least), _MOST_IDLE)

    states = windows = None
    if state:
        idle = idle_count(_IDLE_STATE_BYTES, state, _LEAST_IDLE_STATES)
        guesses = asked.max_draft_tokens * min(batch, _GUESSING_SEQUENCES)
        wanted = 2 * batch + idle + (guesses if asked.speculation else 0)
        count = 1 + take(wanted, state, is_last=not page + window_page)
        states = States(allocator(count, idle, state), PAGE_TOKENS)
    if window:
        decoding = min(longest, window_blocks(window, PAGE_TOKENS, PAGE_TOKENS))
        idle = decoding * idle_count(_IDLE_BYTES, decoding * window_page, _LEAST_IDLE_WINDOWS)
        count = one_window + take((batch - 1) * decoding + idle, window_page, is_last=not page)
        windows = Windows(allocator(count, idle, window_page), PAGE_TOKENS, window)
    pages = batch * longest
    if page:
        most = 2**31 - 1 if asked.kv_cache_bytes else pages
        pages = kept_pages + take(most - kept_pages, page, is_last=True)

    length = min(asked.max_seq_len or context, pages * PAGE_TOKENS)
    if length < 2:
        raise InputError("max_seq_len must be at least 2: one token in, and one out.")
    config = replace(
        asked, max_seq_len=length, max_input_len=min(asked.max_input_len or length, length - 1)
    )
    outputs = batch * (1 + asked.max_draft_tokens if asked.speculation else 1)
    capacity = Capacity(
        asked.max_num_tokens,
        min(outputs, asked.max_num_tokens),
        length,
        pages,
        windows.allocator.count if windows else None,
        states.allocator.count if states else 1,
    )
    blocks = allocator(pages, _IDLE_BYTES // page if page else pages, page)
    scheduler = Scheduler(
        blocks, PAGE_TOKENS, batch, asked.max_num_tokens, windows=windows, states=states
    )
    return config, capacity, scheduler


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
