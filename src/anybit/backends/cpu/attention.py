"""The native program's caches, and attention over them."""

from collections.abc import Callable, Sequence

from anybit.backends.cpu import _native
from anybit.backends.cpu.memory import Reservation
from anybit.ir.attention import Attention, Cache
from anybit.ir.graph import Graph
from anybit.ir.nodes import Op
from anybit.ir.step import Capacity, Chunk


class Caches:
    """All that outlives a step."""

    def __init__(self, graph: Graph, capacity: Capacity, kv_cache_dtype: str) -> None:
        self.positions, self.element = capacity.positions, _native.Element[kv_cache_dtype]
        self._offsets: dict[Cache, int] = {}  # within a page
        self.page_bytes = 0
        for cache in graph.caches:
            self._offsets[cache] = self.page_bytes
            self.page_bytes += cache.heads * self.head_page_bytes(cache.head_dim, kv_cache_dtype)
        self._pages = Reservation(capacity.pages * self.page_bytes)

    @staticmethod
    def head_page_bytes(head_dim: int, kv_cache_dtype: str) -> int:
        return _native.head_page_bytes(head_dim, _native.Element[kv_cache_dtype])

    def address(self, cache: Cache) -> int:
        """Of its share of page 0."""
        return self._pages.address + self._offsets[cache]

    def prepare(self, chunks: Sequence[Chunk]) -> None:
        """Comes before each step."""
        last_page = max((max(chunk[2], default=0) for chunk in chunks), default=0)
        self._pages.commit((last_page + 1) * self.page_bytes)


def _attention(
    op: Attention, caches: Caches, inputs: list[_native.Value], outputs: list[_native.Value]
) -> _native.Operation:
    q, k, v = inputs
    return _native.attention(
        q,
        k,
        v,
        op.cache.head_dim,
        op.scale,
        op.softcap or 0,
        min(op.window or caches.positions, caches.positions),
        caches.address(op.cache),
        caches.page_bytes,
        caches.element,
        outputs[0],
    )


OPERATIONS: dict[type[Op], Callable[..., _native.Operation]] = {Attention: _attention}
