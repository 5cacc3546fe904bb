"""The caches and recurrent states of the torch and Triton programs, and attention in torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.backends.cpu.memory import reserve
from anybit.ir.attention import Attention, Cache, State
from anybit.ir.batch import Batch
from anybit.ir.graph import Graph
from anybit.ir.nodes import Op
from anybit.ir.step import (
    NO_SLOT,
    PAGE_TOKENS,
    Capacity,
    Chunk,
    Extras,
    extras_of,
    state_slots,
    table_limits,
)

LARGEST_HALF = 65504.0
_QUERIES_AT_ONCE = 64  # bounds the memory of the scores


@dataclass(frozen=True)
class Stored:
    """A cache's keys or values."""

    entries: Tensor  # [slots, heads, dim], in fp16 or int8
    scales: Tensor | None  # for int8, [slots, heads]

    def write(self, slots: Tensor, x: Tensor) -> None:
        new = x.unflatten(1, self.entries.shape[1:]).clamp(-LARGEST_HALF, LARGEST_HALF)
        if self.scales is not None:
            scales = self.scales[slots] = new.abs().amax(-1).clamp(min=1e-20) / 127
            new = (new / scales[..., None]).round()
        self.entries[slots] = new.to(self.entries.dtype)

    def read(self, slots: Tensor) -> Tensor:
        entries = self.entries[slots].float()
        return entries if self.scales is None else entries.mul_(self.scales[slots, :, None])


class Caches:
    """All that outlives a step."""

    def __init__(
        self, graph: Graph, capacity: Capacity, kv_cache_dtype: str, device: torch.device
    ) -> None:
        self._capacity, self._device = capacity, device
        self._positions = table_limits(graph, capacity)[1]
        self._window_pages = capacity.window_pages or capacity.pages
        self._has_windows = any(each.window for each in graph.caches)
        self.layers = {each: self._allocate(each, kv_cache_dtype) for each in graph.caches}
        self._states = {
            each: self._reserve((capacity.states, each.size), torch.float32)
            for each in graph.states
        }
        # Fills up a captured step. It has a page of each kind to itself, and saves no state.
        self.padding: Chunk = [0], 0, [capacity.pages], 1, Extras([self._window_pages], NO_SLOT)

    @staticmethod
    def page_bytes(cache: Cache, kv_cache_dtype: str) -> int:
        sizes = (dim + 4 if kv_cache_dtype == "int8" else 2 * dim for dim in cache.stored_dims)
        return PAGE_TOKENS * cache.heads * sum(sizes)

    def slots(self, state: State) -> Tensor:
        """[slots, size]"""
        return self._states[state]

    def window(self, op: Attention) -> int:
        return min(op.cache.window or self._positions, self._positions)

    def can_run(self, chunk: Chunk, index: int) -> bool:
        """Whether all that a step's nth chunk names is in range."""
        extras, (ids, first, pages, outputs) = extras_of(chunk), chunk[:4]
        end = first + len(ids)

        def fits(table: Sequence[int], count: int) -> bool:
            return end <= len(table) * PAGE_TOKENS and 0 <= min(table) <= max(table) < count

        (source, saves), slots = state_slots(chunk, index), self._capacity.states
        return (
            0 <= first < end <= self._positions
            and 0 <= outputs <= len(ids)
            and fits(pages, self._capacity.pages)
            and (not self._has_windows or fits(extras.window_pages or pages, self._window_pages))
            and [len(each) for each in extras.positions] in ([], [len(ids)] * 3)
            and all(first <= low < high <= end for low, high in extras.spans)
            and all(0 < after <= len(ids) for after, _ in saves)
            and (
                not self._states
                or (NO_SLOT <= source < slots and all(0 <= slot < slots for _, slot in saves))
            )
        )

    def _allocate(self, cache: Cache, kv_cache_dtype: str) -> tuple[Stored, Stored]:
        pages = 1 + (self._window_pages if cache.window else self._capacity.pages)  # for `padding`
        shape = pages * PAGE_TOKENS, cache.heads

        def stored(dim: int) -> Stored:
            dtype = getattr(torch, kv_cache_dtype)
            scales = self._reserve(shape, torch.float32) if dtype == torch.int8 else None
            return Stored(self._reserve((*shape, dim), dtype), scales)

        keys = stored(cache.head_dim)
        if cache.is_latent:
            return keys, Stored(keys.entries[..., : cache.value_dim], keys.scales)
        return keys, stored(cache.value_dim)

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._device.type == "cpu":
            return reserve(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self._device)


def places(op: Attention, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """For this layer: the batch's slots, its runs' pages, and the last position each token sees."""
    reaches = batch.reaches if op.sees_spans else batch.positions
    if op.cache.window:
        return batch.window_slots, batch.run_window_pages, reaches
    return batch.slots, batch.run_pages, reaches


def _attention(op: Attention, caches: Caches, batch: Batch, q: Tensor, *new: Tensor) -> Tensor:
    stored, window = caches.layers[op.cache], caches.window(op)
    own_slots, run_pages, reaches = places(op, batch)
    for each, x in zip(stored, new, strict=False):
        each.write(own_slots, x)

    queries = (q * op.scale).unflatten(1, (op.cache.heads, -1, op.cache.head_dim))
    positions = batch.positions
    oldest = positions - positions % window if op.chunked else (positions + 1 - window).clamp(min=0)
    starts, outputs = batch.run_starts.tolist(), []
    for start, end, pages in zip(starts, starts[1:], run_pages.tolist(), strict=False):
        seen = torch.arange(int(oldest[start]), int(reaches[end - 1]) + 1, device=q.device)
        slots = batch.pages[pages + seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
        keys, values = (each.read(slots) for each in stored)
        for first in range(start, end, _QUERIES_AT_ONCE):
            rows = slice(first, min(end, first + _QUERIES_AT_ONCE))
            scores = torch.einsum("qhgd,khd->hgqk", queries[rows], keys)
            scores = (scores / op.softcap).tanh_().mul_(op.softcap) if op.softcap else scores
            hidden = (seen < oldest[rows, None]) | (seen > reaches[rows, None])
            scores = scores.masked_fill(hidden, -math.inf)
            if op.sinks is not None:
                sinks = op.sinks.view(op.cache.heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
                scores = torch.cat([scores, sinks], -1)
            shares = scores.softmax(-1)[..., : len(seen)]
            outputs.append(torch.einsum("hgqk,khd->qhgd", shares, values))
    return torch.cat(outputs).flatten(1)


OPERATIONS: dict[type[Op], Callable[..., Tensor]] = {Attention: _attention}
