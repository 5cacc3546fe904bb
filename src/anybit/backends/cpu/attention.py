"""The native program's caches and recurrent states, and attention."""

from collections.abc import Callable, Sequence

import torch

from anybit.backends.cpu import _native
from anybit.backends.cpu.kernels import _address
from anybit.backends.cpu.memory import Reservation
from anybit.ir.attention import Attention, Cache, State
from anybit.ir.graph import Graph
from anybit.ir.nodes import Op
from anybit.ir.step import Capacity, Chunk, extras_of, state_slots

_LINE_BYTES = 64
# Or a head's share of every page would compete for the same few sets of the CPU's caches.
_STAGGER_BYTES = 256


def _cache_type(cache: Cache, kv_cache_dtype: str) -> _native.CacheType:
    if cache.is_latent and kv_cache_dtype == "mixed":  # whose keys are its values too
        return _native.CacheType.float16
    return _native.CacheType[kv_cache_dtype]


class _Pool:
    """Pages or slots of one size, each with a share for every member."""

    def __init__(self, sizes: dict[Cache | State, int], count: int) -> None:
        self.count = count if sizes else 0
        self.stride, self._offsets = 0, {}
        for member, size in sizes.items():
            self._offsets[member] = self.stride
            self.stride += -(-size // _LINE_BYTES) * _LINE_BYTES
        if self.stride and self.stride % (2 * _STAGGER_BYTES) == 0:
            self.stride += _STAGGER_BYTES
        self._memory = Reservation(max(1, count * self.stride))

    def address(self, member: Cache | State) -> int:
        """Of its share of the first."""
        return self._memory.address + self._offsets[member]

    def commit(self, last: int) -> None:
        self._memory.commit((last + 1) * self.stride)


class Caches:
    """All that outlives a step."""

    def __init__(self, graph: Graph, capacity: Capacity, kv_cache_dtype: str) -> None:
        def pool(has_window: bool, count: int) -> _Pool:
            own = (each for each in graph.caches if bool(each.window) == has_window)
            return _Pool({each: self.page_bytes(each, kv_cache_dtype) for each in own}, count)

        self.positions, self.dtype = capacity.positions, kv_cache_dtype
        self.pages = pool(False, capacity.pages)
        self.window_pages = pool(True, capacity.window_pages or capacity.pages)
        self.states = _Pool({each: 4 * each.size for each in graph.states}, capacity.states)

    @staticmethod
    def page_bytes(cache: Cache, kv_cache_dtype: str) -> int:
        values = 0 if cache.is_latent else cache.value_dim
        kind = _cache_type(cache, kv_cache_dtype)
        return cache.heads * _native.head_page_bytes(cache.head_dim, values, kind)

    def slots(self, state: State) -> _native.StateSlots:
        return _native.StateSlots(self.states.address(state), self.states.stride // 4)

    def prepare(self, chunks: Sequence[Chunk]) -> None:
        """Comes before each step."""
        for index, chunk in enumerate(chunks):
            self.pages.commit(max(chunk[2], default=0))
            if self.window_pages.count:
                self.window_pages.commit(max(extras_of(chunk).window_pages or chunk[2], default=0))
            if self.states.count:
                source, saves = state_slots(chunk, index)
                self.states.commit(max([source, *(slot for _, slot in saves)]))


def _attention(
    op: Attention, caches: Caches, inputs: list[_native.Value], outputs: list[_native.Value]
) -> _native.Operation:
    cache, absent = op.cache, _native.Value(0, 0, 0, False)
    q, k, v = (*inputs, absent, absent)[:3]
    pool = caches.window_pages if cache.window else caches.pages
    spec = _native.AttentionSpec(
        kv_heads=cache.heads,
        head_dim=cache.head_dim,
        value_dim=cache.value_dim,
        latent=cache.is_latent,
        scale=op.scale,
        softcap=op.softcap or 0,
        sinks=0 if op.sinks is None else _address(op.sinks, torch.float32, len(op.sinks)),
        window=min(cache.window or 0, caches.positions),
        chunked=op.chunked,
        sees_spans=op.sees_spans,
        cache=pool.address(cache),
        page_stride=pool.stride,
        type=_cache_type(cache, caches.dtype),
    )
    return _native.attention(spec, q, k, v, outputs[0])


OPERATIONS: dict[type[Op], Callable[..., _native.Operation]] = {Attention: _attention}
