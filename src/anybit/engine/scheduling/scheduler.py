"""Decides which tokens each step computes. It is plain Python, with no tensors.

Sequences run in order of arrival. When the cache is full, the youngest gives up its blocks and
waits to be computed again, so the oldest always makes progress.
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from anybit.engine.scheduling.blocks import BlockAllocator, block_digest


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    adapter: int = 0  # counted from 1; its keys and values suit no other
    computed: int = 0  # how many of the tokens are in the cache
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its full blocks, as far as known


@dataclass(frozen=True)
class Work:
    sequence: Sequence
    count: int  # tokens to compute, from `computed` on
    spare: int  # guessed tokens that may follow them

    @property
    def samples(self) -> bool:
        return self.sequence.computed + self.count == len(self.sequence.tokens)


class Scheduler:
    """No sequence may outgrow the whole cache; the engine's limits see to that."""

    def __init__(
        self,
        allocator: BlockAllocator,
        block_size: int,
        max_batch_size: int,
        max_num_tokens: int,
        reuses_prefixes: bool = True,
    ) -> None:
        self.allocator = allocator
        self.block_size = block_size
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens
        self.reuses_prefixes = reuses_prefixes
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def clear(self) -> None:
        """Forgets every sequence, and all that the cache holds."""
        self.allocator = BlockAllocator(self.allocator.count, self.allocator.idle_limit)
        self.waiting, self.running = deque(), []

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def distrust(self, blocks: Collection[int]) -> None:
        """These may hold NaN, and so may any block computed from them. No prefix is reused, and
        the sequences that share one of them are computed again."""
        self.allocator.forget_prefixes()
        for sequence in self.running[::-1]:
            if any(each in blocks for each in sequence.blocks):
                self.running.remove(sequence)
                self._preempt(sequence)

    def schedule(
        self, wanted_guesses: Callable[[Sequence], int] = lambda sequence: 0
    ) -> list[Work]:
        budget, preemptions = self.max_num_tokens, self.preemptions
        counts: list[int] = []
        while budget and (
            len(counts) < len(self.running) or (preemptions == self.preemptions and self._admit())
        ):
            sequence = self.running[len(counts)]
            if self._make_room(sequence):
                counts.append(min(len(sequence.tokens) - sequence.computed, budget))
                budget -= counts[-1]
        work = []
        for sequence, count in zip(self.running, counts, strict=False):
            spare = 0
            if budget and count == 1:  # guesses get only what real tokens leave over
                room = (len(sequence.blocks) + self.allocator.available) * self.block_size
                spare = min(wanted_guesses(sequence), budget, room - len(sequence.tokens))
                self._grow(sequence, len(sequence.tokens) + spare)
                budget -= spare
            work.append(Work(sequence, count, spare))
        return work

    def advance(self, sequence: Sequence, count: int) -> None:
        """Records that `count` more of its tokens are in the cache."""
        before = sequence.computed // self.block_size
        sequence.computed += count
        if not self.reuses_prefixes:
            return
        for index in range(before, sequence.computed // self.block_size):
            self.allocator.publish(sequence.blocks[index], self._digest(sequence, index))

    def _admit(self) -> bool:
        """Starts the oldest waiting sequence, if all its tokens fit."""
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return False
        sequence, found = self.waiting[0], []
        # The last token is always computed, for its logits.
        for index in range((len(sequence.tokens) - 1) // self.block_size):
            if (block := self.allocator.find(self._digest(sequence, index))) is None:
                break
            found.append(block)
        in_use = sum(block in self.allocator.users for block in found)
        if self._blocks_for(len(sequence.tokens)) - in_use > self.allocator.available:
            return False
        for block in found:
            self.allocator.share(block)
        sequence.blocks, sequence.computed = found, len(found) * self.block_size
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """False if the sequence itself had to give way."""
        while (
            self._blocks_for(len(sequence.tokens)) - len(sequence.blocks) > self.allocator.available
        ):
            youngest = self.running.pop()
            self._preempt(youngest)
            if youngest is sequence:
                return False
        self._grow(sequence, len(sequence.tokens))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _grow(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.blocks) < self._blocks_for(tokens):
            sequence.blocks.append(self.allocator.allocate())

    def _release(self, sequence: Sequence) -> None:
        self.allocator.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        digests, size = sequence.digests, self.block_size
        while len(digests) <= index:
            first = len(digests) * size
            previous = digests[-1] if digests else sequence.adapter.to_bytes(16)
            digests.append(block_digest(previous, sequence.tokens[first : first + size]))
        return digests[index]
