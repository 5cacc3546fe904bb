"""Attention, and the caches that it keeps."""

from dataclasses import dataclass, field

from anybit.ir.nodes import Nodes, Op, require
from anybit.ir.values import Value


@dataclass(frozen=True)
class Cache:
    """Keys and values that outlive a step. Each page has room for its tokens in every cache."""

    name: str
    heads: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """q, k, v -> causal attention, once k and v are stored in the cache."""

    cache: Cache
    scale: float
    window: int | None  # the positions that a token sees, itself included
    softcap: float | None


@dataclass
class AttentionNodes(Nodes):
    _writers: dict[str, tuple[Cache, Value, Value]] = field(default_factory=dict)

    @property
    def caches(self) -> list[Cache]:
        return [cache for cache, _, _ in self._writers.values()]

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
    ) -> Value:
        """Layers that have the same keys and values may name the same cache."""
        require(k.width == v.width and k.width % head_dim == q.width % k.width == 0, "attention")
        writer = Cache(cache, k.width // head_dim, head_dim), k, v
        require(self._writers.setdefault(cache, writer) == writer, "a shared cache")
        return self._one(Attention(writer[0], scale, window, softcap), (q, k, v), q.width)
