"""Which sequences run, and the memory that they hold. It is plain Python, with no tensors.

When the cache is full, a paused sequence or else the youngest gives up its blocks and waits to be
computed again, so the oldest always makes progress.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection
from itertools import islice

from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.sequence import Sequence
from anybit.engine.scheduling.states import States
from anybit.engine.scheduling.windows import Windows
from anybit.ir.step import Extras

_OPENING_TOKENS = 8  # of a prompt's last, which open the answer, and which templates rewrite
_NEAR_BLOCKS = 2  # a fork so soon after a snapshot is not worth another
_LOOK_AHEAD = 8  # waiting sequences that a starting one is compared with


class Batch:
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
        self.short_context: int | None = None  # past it, LongRoPE changes all of a sequence's keys
        self._may_admit = True  # not in a step in which one had to give way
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
                self._preempt(sequence)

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

    def _cached(self, sequence: Sequence) -> int:
        """About how many tokens a waiting sequence would reuse."""
        size, find = self.block_size, self.allocator.find
        blocks = range(sequence.reusable // size)
        return size * bisect_left(
            blocks, True, key=lambda at: find(sequence.digest(at, size)) is None
        )

    def _should_wait(self, sequence: Sequence, *starting: Sequence) -> bool:
        reused = self._cached(sequence) // self.block_size
        return self._awaits_prefix(sequence, reused, *starting)

    def _mark_long(self, short_context: int) -> None:
        """One that has grown past the short context is computed again."""
        for sequence in [*self.waiting, *self.running[::-1]]:
            if len(sequence.tokens) > short_context and not sequence.is_long:
                if sequence.blocks:
                    self._preempt(sequence)
                sequence.mark_long()

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence, if all its tokens fit once paused ones have given way."""
        while self._may_admit:
            found, matched = self._prefix(sequence)
            if self.states and self._awaits_prefix(sequence, len(found)):
                break
            if self._fits(sequence, found):
                self._start(sequence, found, matched)
                if sequence.reused is None:
                    sequence.reused = sequence.computed
                return True
            if (paused := self._paused()) is None:
                break
            self._preempt(paused)
        return False

    def _prefix(self, sequence: Sequence) -> tuple[list[int], int]:
        """The blocks to reuse, and how many match, though a window or a state may be missing."""
        found: list[int] = []
        if len(self.running) >= self.max_batch_size:  # it cannot start, so spare the search
            return found, 0
        for index in range(sequence.reusable // self.block_size):
            if (block := self.allocator.find(sequence.digest(index, self.block_size))) is None:
                break
            found.append(block)
        matched = len(found)
        if self._partial:
            del found[self._resumable(sequence.digests[:matched]) :]
        return found, matched

    def _fits(self, sequence: Sequence, found: list[int]) -> bool:
        in_use = sum(block in self.allocator.users for block in found)
        return (
            len(self.running) < self.max_batch_size
            and self._blocks_for(len(sequence.tokens)) - in_use <= self.allocator.available
            and all(
                each.can_start(sequence, len(found), self.max_num_tokens) for each in self._partial
            )
        )

    def _start(self, sequence: Sequence, found: list[int], matched: int) -> None:
        size, reused = self.block_size, len(found)
        for block in found:
            self.allocator.share(block)
        sequence.blocks, sequence.computed = found, reused * size
        self._grow(sequence, len(sequence.tokens))
        self.waiting.remove(sequence)
        self.running.append(sequence)
        for each in self._partial:
            each.start(sequence, reused)
        if self._partial:
            sequence.forks[sequence.computed] = True
            others = islice(self.waiting, _LOOK_AHEAD)
            for shared in (matched, *(sequence.shared_blocks(each, size) for each in others)):
                if shared > reused + _NEAR_BLOCKS:
                    sequence.forks[shared * size] = True

    def _resumable(self, digests: list[bytes]) -> int:
        """How many of a prefix's blocks can be reused, in every kind of layer."""
        kinds = zip(*(each.resumable(digests) for each in self._partial), strict=True)
        return max((count for count, each in enumerate(kinds, 1) if all(each)), default=0)

    def _awaits_prefix(self, sequence: Sequence, reused: int, *starting: Sequence) -> bool:
        """Whether another prompt is about to reach the place where this one parts from it."""
        for other in (*self.running, *starting) if self.reuses_prefixes else ():
            if other.unread > self.block_size and not other.is_paused():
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
            if (victim := self._paused()) is None:
                victim, self._may_admit = self.running[-1], False
            self._preempt(victim)
            if victim is sequence:
                return False
        self._grow(sequence, length)
        if windows:
            windows.grow(sequence, sequence.computed + count)
        return True

    def _room_to_guess(self, sequence: Sequence) -> int:
        room = (len(sequence.blocks) + self.allocator.available) * self.block_size
        if self.windows:
            room = min(room, self.windows.room(sequence))
        if self.short_context and not sequence.is_long:
            room = min(room, self.short_context)
        room -= len(sequence.tokens)
        return min(room, self.states.allocator.available) if self.states else room

    def _extras(self, sequence: Sequence, count: int, spare: int) -> Extras:
        end = sequence.computed + count + spare
        pages = self.windows.grow(sequence, end) if self.windows else ()
        return Extras(pages, *self.states.plan(sequence, count, spare) if self.states else ())

    def _paused(self) -> Sequence | None:
        return next((each for each in reversed(self.running) if each.is_paused()), None)

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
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
