"""Decides which tokens each step computes. It is plain Python, and computes with no tensors.

Sequences run in order of arrival. When the cache is full, the youngest gives up its blocks and
waits to be computed again, so the oldest always makes progress.
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice

from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.sequence import Sequence
from anybit.engine.scheduling.states import States
from anybit.engine.scheduling.windows import Windows
from anybit.ir.step import Extras

_OPENING_TOKENS = 8  # of a prompt's last, which open the answer, and which templates rewrite
_NEAR_BLOCKS = 2  # a fork so soon after a snapshot is not worth another
_LOOK_AHEAD = 8  # waiting sequences that a starting one is compared with


@dataclass(slots=True)
class Work:
    sequence: Sequence
    count: int  # tokens to compute, from `computed` on
    spare: int  # guessed tokens that may follow them
    extras: Extras | None = None  # its windows' pages and its state's slots

    @property
    def samples(self) -> bool:
        return self.sequence.computed + self.count == len(self.sequence.tokens)


class Scheduler:
    """No sequence may outgrow the whole cache; the engine's limits see to that.

    `allocator` has the blocks that hold all of a sequence. A model may also have `windows`, and
    recurrent `states`.
    """

    def __init__(
        self,
        allocator: BlockAllocator,
        block_size: int,
        max_batch_size: int,
        max_num_tokens: int,
        reuses_prefixes: bool = True,
        windows: Windows | None = None,
        states: States | None = None,
    ) -> None:
        self.allocator, self.windows, self.states = allocator, windows, states
        self.block_size = block_size
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens
        self.reuses_prefixes = reuses_prefixes
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._partial: list[Windows | States] = [each for each in (windows, states) if each]

    @property
    def touched_bytes(self) -> int:
        """Of all the blocks and slots that were ever handed out."""
        allocators = [self.allocator, *(each.allocator for each in self._partial)]
        return sum(each.touched * each.block_bytes for each in allocators)

    def clear(self) -> None:
        """Forgets every sequence, and all that the cache holds."""
        self.allocator.clear()
        for each in self._partial:
            each.clear()
        self.waiting, self.running = deque(), []

    def add(self, sequence: Sequence) -> None:
        if self._partial:
            sequence.forks = _expected_forks(sequence, self.block_size)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def distrust(self, blocks: Collection[int]) -> None:
        """These may hold NaN, and so may any block or state computed from them. No prefix is
        reused, and the sequences that share one of them are computed again."""
        self.allocator.forget_prefixes()
        for each in self._partial:
            each.allocator.forget_prefixes()
        for sequence in self.running[::-1]:
            if any(each in blocks for each in sequence.blocks) or (
                # A window or a snapshot may be another's, whose other blocks are not shared.
                self._partial and blocks
            ):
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
            count = min(len(sequence.tokens) - sequence.computed, budget)
            if sequence.spans and (uncut := sequence.uncut(count)) < count:
                budget = count = uncut
            if count and self._make_room(sequence, count):
                counts.append(count)
                budget -= count
        work = []
        for sequence, count in zip(self.running, counts, strict=False):
            spare = 0
            # Guesses get only what real tokens leave over.
            if budget and count == 1 and (wanted := wanted_guesses(sequence)):
                spare = min(wanted, budget, self._room_to_guess(sequence))
                self._grow(sequence, len(sequence.tokens) + spare)
                budget -= spare
            extras = self._extras(sequence, count, spare) if self._partial else None
            work.append(Work(sequence, count, spare, extras))
        return work

    def advance(self, sequence: Sequence, count: int) -> None:
        """Records that `count` more of its tokens are in the cache."""
        size, before = self.block_size, sequence.computed
        sequence.computed += count
        if not self.reuses_prefixes:
            return
        filled = range(before // size, sequence.computed // size)
        for index in filled:
            self.allocator.publish(sequence.blocks[index], sequence.digest(index, size))
        if self.windows and filled:
            self.windows.advance(sequence, filled)
        if self.states:
            self.states.advance(sequence)

    def _admit(self) -> bool:
        """Starts the oldest waiting sequence, if all its tokens fit."""
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return False
        sequence, size, found = self.waiting[0], self.block_size, []
        # The last token is always computed, for its logits.
        for index in range((len(sequence.tokens) - 1) // size):
            if (block := self.allocator.find(sequence.digest(index, size))) is None:
                break
            found.append(block)
        matched = len(found)
        if self._partial:
            del found[self._resumable(sequence.digests[:matched]) :]
        in_use = sum(block in self.allocator.users for block in found)
        if (
            self._blocks_for(len(sequence.tokens)) - in_use > self.allocator.available
            or not all(
                each.can_start(sequence, len(found), self.max_num_tokens) for each in self._partial
            )
            or (self.states and self._awaits_snapshot(sequence, len(found)))
        ):
            return False
        for block in found:
            self.allocator.share(block)
        sequence.blocks, sequence.computed = found, len(found) * size
        self.running.append(self.waiting.popleft())
        for each in self._partial:
            each.start(sequence, len(found))
        if self._partial:
            sequence.forks[sequence.computed] = True
            others = islice(self.waiting, _LOOK_AHEAD)
            for shared in (matched, *(sequence.shared_blocks(each, size) for each in others)):
                if shared > len(found) + _NEAR_BLOCKS:
                    sequence.forks[shared * size] = True
        return True

    def _resumable(self, digests: list[bytes]) -> int:
        """How many of a prefix's blocks can be reused, in every kind of layer."""
        kinds = zip(*(each.resumable(digests) for each in self._partial), strict=True)
        return max((count for count, each in enumerate(kinds, 1) if all(each)), default=0)

    def _awaits_snapshot(self, sequence: Sequence, reused: int) -> bool:
        """Whether a running prompt is about to reach the place where this one parts from it."""
        for other in self.running:
            if len(other.tokens) - other.computed > self.block_size:
                shared = other.shared_blocks(sequence, self.block_size)
                if shared > max(reused + _NEAR_BLOCKS, other.computed // self.block_size):
                    other.forks[shared * self.block_size] = True
                    return True
        return False

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """False if the sequence itself had to give way."""
        length, windows = len(sequence.tokens), self.windows
        while self._blocks_for(length) - len(sequence.blocks) > self.allocator.available or (
            windows and windows.room(sequence) < sequence.computed + count
        ):
            youngest = self.running.pop()
            self._preempt(youngest)
            if youngest is sequence:
                return False
        self._grow(sequence, length)
        if windows:
            windows.grow(sequence, sequence.computed + count)
        return True

    def _room_to_guess(self, sequence: Sequence) -> int:
        room = (len(sequence.blocks) + self.allocator.available) * self.block_size
        if self.windows:
            room = min(room, self.windows.room(sequence))
        room -= len(sequence.tokens)
        return min(room, self.states.allocator.available) if self.states else room

    def _extras(self, sequence: Sequence, count: int, spare: int) -> Extras:
        end = sequence.computed + count + spare
        pages = self.windows.grow(sequence, end) if self.windows else ()
        return Extras(pages, *self.states.plan(sequence, count, spare) if self.states else ())

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _grow(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.blocks) * self.block_size < tokens:
            sequence.blocks.append(self.allocator.allocate())

    def _release(self, sequence: Sequence) -> None:
        self.allocator.release(sequence.blocks)
        for each in self._partial:
            each.release(sequence)
        sequence.blocks, sequence.computed = [], 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


def _expected_forks(prompt: Sequence, block_size: int) -> dict[int, bool]:
    """Where later prompts may part from it: as its answer opens, and after its first message.

    For a document with another question after it, there are more at growing distances from the
    end, so that what is computed again is at most about three times what differs.
    """
    tokens, forks = prompt.tokens, {}
    distance = _NEAR_BLOCKS * block_size
    while distance < len(tokens):
        forks[(len(tokens) - distance) // block_size * block_size] = False
        distance *= 4
    ends = (at for at in range(block_size, len(tokens)) if tokens[at] in prompt.turn_ends)
    for at in (next(ends, 0), max(0, len(tokens) - _OPENING_TOKENS)):
        forks[at // block_size * block_size] = True
    return forks
