"""Hands out the KV cache's blocks, and remembers what full ones hold, to reuse prefixes."""

import hashlib
from array import array
from collections.abc import Sequence


def block_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block's tokens and all before them."""
    return hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockAllocator:
    """A block is in use, idle (unused, but still holding a prefix), or empty.

    A block's memory is committed when it is first written. So past `idle_limit` idle blocks, the
    oldest is taken before a new one is.
    """

    def __init__(self, count: int, idle_limit: int) -> None:
        self.count = count
        self.touched = 0  # blocks from here on were never handed out
        self.users: dict[int, int] = {}
        self.idle_limit = idle_limit
        self._idle: dict[int, None] = {}  # oldest first
        self._empty: list[int] = []
        self._blocks: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self.users)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self.touched < self.count and len(self._idle) <= self.idle_limit:
            block = self.touched
            self.touched += 1
        else:
            block = next(iter(self._idle))
            del self._idle[block], self._blocks[self._digests.pop(block)]
        self.users[block] = 1
        return block

    def find(self, digest: bytes) -> int | None:
        return self._blocks.get(digest)

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self.users[block] = self.users.get(block, 0) + 1

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a full block to others. Nobody writes to it again."""
        if digest not in self._blocks:
            self._blocks[digest], self._digests[block] = block, digest

    def forget_prefixes(self) -> None:
        """Blocks in use stay with their users, and are offered to no others."""
        self._empty += self._idle
        self._idle, self._blocks, self._digests = {}, {}, {}

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self.users[block] -= 1
            if self.users[block]:
                continue
            del self.users[block]
            if block in self._digests:
                self._idle[block] = None
            else:
                self._empty.append(block)
