"""One request's tokens, and what names each prefix of them."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from anybit.models.rope import LONG_SHIFT


@dataclass(frozen=True, eq=False)
class Span:
    """Tokens of a prompt whose embeddings are given, such as an image's."""

    start: int
    embeddings: Tensor  # [tokens, width]
    digest: bytes  # of all that they were made from
    bidirectional: bool = False  # its tokens see each other, so one step must compute them all

    @property
    def end(self) -> int:
        return self.start + self.embeddings.shape[0]


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    adapter: int = 0  # counted from 1; its keys and values suit no other
    spans: tuple[Span, ...] = ()  # in order
    positions: list[list[int]] | None = None  # the prompt's, along each of three axes
    turn_ends: Collection[int] = ()  # the tokens that end a message of a chat
    images: Any = None  # for a program that takes them whole, in place of spans
    caller: object = None  # steps are shared fairly between those that differ
    is_paused: Callable[[], bool] = bool  # while its reader is far behind
    # The first position whose logits are still wanted, for the prompt's log-probabilities.
    unscored: int | None = None
    reused: int | None = None  # how many tokens the cache held when it first started
    overtaken: int = 0  # by how many later ones, while it was next in line
    computed: int = 0  # how many of the tokens are in the cache
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its full blocks, as far as known
    # Where another prompt may part from this one, at the ends of blocks, and whether it is likely.
    forks: dict[int, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # New tokens go on from the prompt's largest position.
        self._shift = max(map(max, self.positions)) + 1 - len(self.tokens) if self.positions else 0

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the cache, which holds no logits."""
        return len(self.tokens) - 1 if self.unscored is None else self.unscored

    @property
    def is_long(self) -> bool:
        return self._shift == LONG_SHIFT

    def mark_long(self) -> None:
        """For LongRoPE. Its positions tell the program, and keep its prefixes from short ones'."""
        self.positions, self._shift, self.digests = [[], [], []], LONG_SHIFT, []

    def spans_in(self, start: int, end: int) -> list[Span]:
        return [each for each in self.spans if each.start < end and start < each.end]

    def positions_in(self, start: int, end: int) -> list[list[int]]:
        """Along each axis. Empty where they are the tokens' own places."""
        if not self.positions:
            return []
        later = range(max(start, len(self.positions[0])) + self._shift, end + self._shift)
        found = [[*axis[start:end], *later] for axis in self.positions]
        return [] if found == [list(range(start, end))] * len(found) else found

    def uncut(self, count: int, most: int) -> int:
        """How many of the next tokens one step may compute: about `count`, and `most` at most."""
        end = self.computed + min(count, most)
        for each in self.spans:
            if each.bidirectional and each.start < end < each.end:
                is_next = each.start <= self.computed and each.end - self.computed <= most
                end = each.end if is_next else max(each.start, self.computed)
        return end - self.computed

    def digest(self, index: int, block_size: int) -> bytes:
        """Names a full block's tokens and all before them."""
        digests = self.digests
        while len(digests) <= index:
            start, end = len(digests) * block_size, (len(digests) + 1) * block_size
            data = digests[-1] if digests else self.adapter.to_bytes(16)
            data += array("q", self.tokens[start:end]).tobytes()
            if self.spans or self.positions:
                data += self._describe(start, end)
            digests.append(hashlib.blake2b(data, digest_size=16).digest())
        return digests[index]

    def shared_blocks(self, other: "Sequence", block_size: int) -> int:
        """How many of its first blocks `other` could reuse."""
        most = min(len(self.tokens), other.reusable) // block_size
        return bisect_left(
            range(most),
            True,
            key=lambda index: self.digest(index, block_size) != other.digest(index, block_size),
        )

    def _describe(self, start: int, end: int) -> bytes:
        """Empty for plain text, which therefore matches text that no span follows."""
        spans = [
            (each.start, each.end, each.digest, each.bidirectional)
            for each in self.spans_in(start, end)
        ]
        positions = self.positions_in(start, end)
        return repr((spans, positions)).encode() if spans or positions else b""
