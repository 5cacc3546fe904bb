"""Attention, and what a sequence keeps between steps: caches, and recurrent states."""

from dataclasses import dataclass, field

from torch import Tensor

from anybit.ir.nodes import Nodes, Op, require
from anybit.ir.values import Value

MAX_HEAD_DIM = 576  # the C++ engine is compiled with the same number


@dataclass(frozen=True)
class Cache:
    """Keys and values that outlive a step.

    There are two kinds of page. One has room for its tokens in every cache with a window, and the
    other in all the rest.
    """

    name: str
    heads: int
    head_dim: int
    value_dim: int
    window: int | None = None  # the most positions that a token sees, itself included
    is_latent: bool = False  # each value is the start of its key, and is not stored again

    @property
    def stored_dims(self) -> tuple[int, ...]:
        return (self.head_dim,) if self.is_latent else (self.head_dim, self.value_dim)


@dataclass(frozen=True)
class State:
    """A recurrent layer's floats for one sequence. Each slot has room for every state."""

    name: str
    size: int


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """q, and what the cache must first store -> causal attention.

    It stores k and v, a latent k alone, or nothing if an earlier layer has filled the cache.
    """

    cache: Cache
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, one more score in its softmax, with no value
    chunked: bool = False  # a token sees back to a multiple of the window, and no further
    sees_spans: bool = True  # a token in one of a chunk's spans sees to that span's end


@dataclass
class AttentionNodes(Nodes):
    _writers: dict[str, tuple[Cache, Value, Value]] = field(default_factory=dict)
    states: list[State] = field(default_factory=list)

    @property
    def caches(self) -> list[Cache]:
        return [cache for cache, _, _ in self._writers.values()]

    def state(self, name: str, size: int) -> State:
        require(size > 0 and all(each.name != name for each in self.states), "a recurrent state")
        self.states.append(State(name, size))
        return self.states[-1]

    def attention(
        self,
        cache: str,
        q: Value,
        k: Value,
        v: Value,
        head_dim: int,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        chunked: bool = False,
        sees_spans: bool = True,
    ) -> Value:
        """Layers that have the same keys, values and window may name the same cache.

        A single head's `v` that is a view of the first columns of `k` makes the cache latent.
        """
        kv_heads, heads = k.width // head_dim, q.width // head_dim
        require(
            k.width % head_dim == 0
            and q.width % k.width == v.width % kv_heads == 0
            and max(head_dim, v.width // kv_heads) <= MAX_HEAD_DIM
            and (sinks is None or sinks.shape == (heads,))
            and (window or 1) > 0
            and bool(window or not chunked),
            "attention",
        )
        is_latent = (
            kv_heads == 1
            and (v.whole or v, v.offset) == (k.whole or k, k.offset)
            and v.width <= k.width
        )
        own = Cache(cache, kv_heads, head_dim, v.width // kv_heads, window or None, is_latent)
        stored = () if cache in self._writers else (k, v)[: len(own.stored_dims)]
        require(self._writers.setdefault(cache, (own, k, v)) == (own, k, v), "a shared cache")
        op = Attention(own, scale, softcap, sinks, chunked, sees_spans)
        return self._one(op, (q, *stored), heads * own.value_dim)
