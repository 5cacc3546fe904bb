"""Shares memory out between caches and recurrent states, and fills in the limits that follow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anybit.accelerator.host import free_address_space
from anybit.engine.config import EngineConfig
from anybit.engine.model import Model
from anybit.engine.offload import CacheSizes
from anybit.engine.scheduling.blocks import BlockAllocator, IdleAllowance
from anybit.engine.scheduling.pace import Pace
from anybit.engine.scheduling.scheduler import SCORED_ROWS, Scheduler
from anybit.engine.scheduling.states import States
from anybit.engine.scheduling.windows import Windows, window_blocks
from anybit.errors import InputError
from anybit.ir.step import PAGE_TOKENS, Capacity

# Unless the user sized the cache, it keeps this much of finished requests, and more if it is free.
_IDLE_BYTES = 2**26
_IDLE_STATE_BYTES = 2**28
# Of windows and states, it keeps at least those after a system prompt, a prompt and an answer.
_LEAST_IDLE_WINDOWS = 3
_LEAST_IDLE_STATES = 12  # for several chats, since a state serves only one place in each
_MOST_IDLE = 256
_LEAST_SEQUENCES = 4  # that have pages, so that chats can alternate even with a batch of one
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
    sides = model.cache_sizes(config, draft)
    weights = [model.weight_bytes - model.offloaded_bytes, model.offloaded_bytes]
    if draft:
        weights[0] += draft.weight_bytes
    total, budgets = CacheSizes.total(sides), []
    # A page is on both sides of an offloaded model, so the side that fills first sets the budget.
    for placement, own, held in zip(model.placements, sides, weights, strict=False):
        spare = placement.spare_memory(held * neighbours) // neighbours
        if placement.is_cpu:  # under `ulimit -v`, unused pages count too
            spare = min(spare, free_address_space())
        elif model.plan:
            spare -= model.plan.tower_room
        if share := own.share(total) if any(total) else 1:
            budgets.append(int(spare // 2 / share))
    window = max((each.window or 0 for each in model.graph.caches), default=0)
    return Footprint(config.kv_cache_bytes or min(budgets), *total, window)


def common_footprint(ranks: Sequence[Sequence[int]]) -> Footprint:
    """What fits on every rank."""
    budgets, *sizes = zip(*ranks, strict=True)
    return Footprint(min(budgets), *map(max, sizes))


def fit(
    asked: EngineConfig,
    context: int,
    sizes: Footprint,
    commits_lazily: bool,
    pace: Pace | None = None,
) -> tuple[EngineConfig, Capacity, Scheduler]:
    """The config with its limits filled in, and a program's capacity with its scheduler.

    Where all memory is committed from the start, or the user sized it, all may hold prefixes.
    """
    sizes = _without_needless_window(asked, context, sizes)
    pages, window_pages, slots = _share_out(asked, context, sizes)
    length = min(asked.max_seq_len or context, pages * PAGE_TOKENS)
    if length < 2:
        raise InputError("max_seq_len must be at least 2: one token in, and one out.")
    config = replace(
        asked, max_seq_len=length, max_input_len=min(asked.max_input_len or length, length - 1)
    )
    batch, tokens = asked.max_batch_size, asked.max_num_tokens
    sampled = batch * (1 + asked.max_draft_tokens if asked.speculation else 1)
    outputs, allowance = min(tokens, sampled + SCORED_ROWS), IdleAllowance()
    capacity = Capacity(tokens, outputs, length, pages, window_pages or None, slots or 1)

    def allocator(count: int, idle: int, size: int) -> BlockAllocator:
        is_bounded = commits_lazily and not asked.kv_cache_bytes
        made = BlockAllocator(count, idle if is_bounded else count, size, allowance.has_room)
        allowance.allocators.append(made)
        return made

    blocks = allocator(pages, _IDLE_BYTES // sizes.page if sizes.page else pages, sizes.page)
    windows = states = None
    if window_pages:
        own = allocator(window_pages, _idle_window_pages(_IDLE_BYTES, sizes), sizes.window_page)
        windows = Windows(own, PAGE_TOKENS, sizes.window)
    if slots:
        own = allocator(slots, _idle_states(_IDLE_STATE_BYTES, sizes), sizes.state)
        states = States(own, PAGE_TOKENS)
    scheduler = Scheduler(blocks, PAGE_TOKENS, batch, tokens, True, windows, states, pace)
    return config, capacity, scheduler


def _without_needless_window(asked: EngineConfig, context: int, sizes: Footprint) -> Footprint:
    """Where no sequence could be long enough to gain, all layers use the same pages."""
    length, both = asked.max_seq_len or context, sizes.page + sizes.window_page
    if 0 < sizes.window < length and (
        sizes.state + _one_window(asked, length, sizes) * both <= sizes.budget
    ):
        return sizes
    return Footprint(sizes.budget, both, state=sizes.state)


def _share_out(asked: EngineConfig, context: int, sizes: Footprint) -> tuple[int, int, int]:
    """How many pages, window pages and slots.

    First comes what one sequence needs, then some snapshots, then the model's whole context, and
    then more sequences. Slots and window pages never take more than half of what is left.
    """
    budget, page, window_page, state, window = sizes
    batch, length = asked.max_batch_size, asked.max_seq_len or context
    needed = asked.max_seq_len or max(2, asked.max_input_len or 0)
    pages, slots = _pages(needed), int(state > 0)
    window_pages = _one_window(asked, length, sizes) if window else 0
    least = pages * page + window_pages * window_page + slots * state
    if least > budget:
        raise InputError(
            f"A sequence of {needed:,} tokens needs {least:,} bytes of KV cache. Raise "
            "kv_cache_bytes, or lower max_seq_len."
        )
    left = budget - least

    def take(wanted: int, size: int, is_last: bool = True) -> int:
        nonlocal left
        count = max(0, min(wanted, left // (size if is_last else 2 * size) if size else wanted))
        left -= count * size
        return count

    if state:
        slots += take(_LEAST_IDLE_STATES, state, is_last=not page + window_page)
    affordable = (budget - slots * state) // max(1, page + window_page)  # if no window passed
    pages += take(min(_pages(length), affordable) - pages, page)
    if state:
        guesses = asked.max_draft_tokens * min(batch, _GUESSING_SEQUENCES) * bool(asked.speculation)
        wanted = 2 * batch + _idle_states(budget, sizes) + guesses
        slots += take(wanted - slots, state, is_last=not page + window_page)
    if window:
        wanted = (batch - 1) * _decoding_window(sizes) + _idle_window_pages(budget, sizes)
        window_pages += take(wanted, window_page, is_last=not page)
    sequences = max(batch, _LEAST_SEQUENCES)
    most = 2**31 - 1 if asked.kv_cache_bytes and page else sequences * _pages(length)
    return pages + take(most - pages, page), window_pages, slots


def _one_window(asked: EngineConfig, length: int, sizes: Footprint) -> int:
    return min(_pages(length), window_blocks(sizes.window, asked.max_num_tokens, PAGE_TOKENS))


def _decoding_window(sizes: Footprint) -> int:
    return window_blocks(sizes.window, PAGE_TOKENS, PAGE_TOKENS)


def _idle_window_pages(room: int, sizes: Footprint) -> int:
    pages = _decoding_window(sizes)
    count = room // (pages * sizes.window_page)
    return pages * min(max(count, _LEAST_IDLE_WINDOWS), _MOST_IDLE)


def _idle_states(room: int, sizes: Footprint) -> int:
    return min(max(room // sizes.state, _LEAST_IDLE_STATES), _MOST_IDLE)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
