"""The caches of finished requests, from which later prompts go on."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anybit.integrations.transformers.eager import caches

_MOST_KEPT = 64


class Snapshot(NamedTuple):
    cache: Any
    size: int  # in bytes


@dataclass(frozen=True, eq=False)
class Prefix:
    kind: Hashable  # whatever else decides what the cache holds, such as the adapter
    tokens: NDArray[np.int64]
    cache: Any
    snapshots: dict[int, Snapshot]  # by how many tokens they had seen

    @cached_property
    def size(self) -> int:
        return caches.cache_bytes(self.cache) + sum(each.size for each in self.snapshots.values())

    def shared(self, tokens: NDArray[np.int64]) -> int:
        length = min(len(tokens), len(self.tokens))
        differing = np.flatnonzero(tokens[:length] != self.tokens[:length])
        return int(differing[0]) if len(differing) else length

    def reach(self, most: int) -> int:
        """The longest start that it can give a cache for."""
        if most == len(self.tokens) or caches.can_crop(self.cache, len(self.tokens)):
            return most
        return max((each for each in self.snapshots if each <= most), default=0)

    def cache_at(self, length: int) -> Any:
        if caches.can_crop(self.cache, len(self.tokens)):
            return caches.cropped(self.cache, len(self.tokens) - length)
        if length == len(self.tokens):
            return caches.restored(caches.snapshot(self.cache, length), length, self.cache)
        return caches.restored(self.snapshots[length].cache, length, self.cache)


class Match(NamedTuple):
    reach: int = 0  # tokens that `prefix` can give
    shared: int = 0  # tokens that some earlier request began with
    prefix: Prefix | None = None


class Prefixes:
    def __init__(self) -> None:
        self._kept: list[Prefix] = []  # the least recently used first

    @property
    def size(self) -> int:
        return sum(each.size for each in self._kept)

    def clear(self) -> None:
        self._kept = []

    def add(self, prefix: Prefix) -> None:
        """It replaces those that it can stand in for."""

        def is_covered(old: Prefix) -> bool:
            ends = [*old.snapshots, len(old.tokens)]
            return (
                old.kind == prefix.kind
                and prefix.shared(old.tokens) == len(old.tokens)
                and all(prefix.reach(each) == each for each in ends)
            )

        self._kept = [*(each for each in self._kept if not is_covered(each)), prefix][-_MOST_KEPT:]

    def find(self, kind: Hashable, tokens: NDArray[np.int64]) -> Match:
        shared = {each: each.shared(tokens) for each in self._kept[::-1] if each.kind == kind}
        if not shared:
            return Match()
        best = max(shared, key=lambda each: each.reach(shared[each]))
        if reach := best.reach(shared[best]):
            self._kept.remove(best)
            self._kept.append(best)
        return Match(reach, max(shared.values()), best)

    def trim(self, room: int, usual: int) -> None:
        """To the `usual` size, which only the latest may pass, and in any case to `room`."""
        while self._kept and self.size > (min(room, usual) if len(self._kept) > 1 else room):
            del self._kept[0]
