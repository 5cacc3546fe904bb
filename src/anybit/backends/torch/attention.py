"""The caches of the torch and Triton programs, and attention over them in plain torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.backends.cpu.memory import reserve
from anybit.ir.attention import Attention, Cache
from anybit.ir.batch import Batch
from anybit.ir.graph import Graph
from anybit.ir.nodes import Op
from anybit.ir.step import PAGE_TOKENS, Capacity, table_limits

LARGEST_HALF = 65504.0
_QUERIES_AT_ONCE = 64  # bounds the memory of the scores


@dataclass(frozen=True)
class LayerCache:
    """entries: [keys and values, slots, heads, head_dim]. If they are int8, each head of each slot
    has a scale."""

    entries: Tensor
    scales: Tensor | None


class Caches:
    """All that outlives a step."""

    def __init__(
        self, graph: Graph, capacity: Capacity, kv_cache_dtype: str, device: torch.device
    ) -> None:
        self._capacity, self._device = capacity, device
        self._positions = table_limits(graph, capacity)[1]
        self.layers = {each: self._allocate(each, kv_cache_dtype) for each in graph.caches}

    @staticmethod
    def head_page_bytes(head_dim: int, kv_cache_dtype: str) -> int:
        return 2 * PAGE_TOKENS * (head_dim + 4 if kv_cache_dtype == "int8" else 2 * head_dim)

    def window(self, op: Attention) -> int:
        return min(op.window or self._positions, self._positions)

    def _allocate(self, cache: Cache, kv_cache_dtype: str) -> LayerCache:
        # One page more than the scheduler hands out, for the tokens that pad a captured step.
        shape = 2, (self._capacity.pages + 1) * PAGE_TOKENS, cache.heads
        entries = self._reserve((*shape, cache.head_dim), getattr(torch, kv_cache_dtype))
        scales = self._reserve(shape, torch.float32) if kv_cache_dtype == "int8" else None
        return LayerCache(entries, scales)

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._device.type == "cpu":
            return reserve(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self._device)


def _attention(
    op: Attention, caches: Caches, batch: Batch, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    cache, head_dim = caches.layers[op.cache], op.cache.head_dim
    window = caches.window(op)
    new = torch.stack([k, v]).unflatten(2, (-1, head_dim)).clamp(-LARGEST_HALF, LARGEST_HALF)
    if cache.scales is not None:
        scales = cache.scales[:, batch.slots] = new.abs().amax(-1).clamp(min=1e-20) / 127
        new = (new / scales[..., None]).round()
    cache.entries[:, batch.slots] = new.to(cache.entries.dtype)

    queries = (q * op.scale).unflatten(1, (new.shape[2], -1, head_dim))
    starts, positions, outputs = batch.span_starts.tolist(), batch.positions.tolist(), []
    for start, end, pages in zip(starts, starts[1:], batch.span_pages.tolist(), strict=False):
        oldest = max(0, positions[start] + 1 - window)
        seen = torch.arange(oldest, positions[end - 1] + 1, device=q.device)
        slots = batch.pages[pages + seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
        entries = cache.entries[:, slots].float()
        if cache.scales is not None:
            entries *= cache.scales[:, slots, :, None]
        for first in range(start, end, _QUERIES_AT_ONCE):
            rows = slice(first, min(end, first + _QUERIES_AT_ONCE))
            scores = torch.einsum("qhgd,khd->hgqk", queries[rows], entries[0])
            scores = (scores / op.softcap).tanh_().mul_(op.softcap) if op.softcap else scores
            ages = batch.positions[rows, None] - seen
            scores = scores.masked_fill((ages < 0) | (ages >= window), -math.inf)
            outputs.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), entries[1]))
    return torch.cat(outputs).flatten(1)


OPERATIONS: dict[type[Op], Callable[..., Tensor]] = {Attention: _attention}
