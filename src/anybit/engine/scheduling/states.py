"""The slots of recurrent layers' state: one for each running sequence, and snapshots.

A state cannot be wound back, so a prefix can be reused only where a snapshot was taken: at a
sequence's forks, and at the end of its last full block. Snapshots get only the slots that are free.
"""

from dataclasses import dataclass, field

from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.sequence import Sequence
from anybit.ir.step import NO_SLOT


@dataclass
class _Slots:
    own: int  # nobody else reads it
    latest: int | None  # its last snapshot
    latest_at: int
    was_found: bool  # the last snapshot is another sequence's
    saves: dict[int, int] = field(default_factory=dict)  # the present step's, by position


class States:
    def __init__(self, allocator: BlockAllocator, block_size: int) -> None:
        self.allocator = allocator
        self._size = block_size
        self._slots: dict[Sequence, _Slots] = {}

    def clear(self) -> None:
        self.allocator.clear()
        self._slots = {}

    def resumable(self, digests: list[bytes]) -> list[bool]:
        """For each of a prefix's blocks, whether a sequence can go on from its end."""
        return [self.allocator.find(digest) is not None for digest in digests]

    def can_start(self, sequence: Sequence, reused: int, step_tokens: int) -> bool:
        snapshot = self._found(sequence, reused)
        is_idle = snapshot is not None and snapshot not in self.allocator.users
        return self.allocator.available > is_idle

    def start(self, sequence: Sequence, reused: int) -> None:
        if (snapshot := self._found(sequence, reused)) is not None:
            self.allocator.share(snapshot)
        own = self.allocator.allocate()
        self._slots[sequence] = _Slots(own, snapshot, reused * self._size, was_found=True)

    def plan(self, sequence: Sequence, count: int, spare: int) -> tuple[int, list[tuple[int, int]]]:
        """A step's source and saves. Any guess may be the first wrong one, so each takes a slot."""
        slots, start = self._slots[sequence], sequence.computed
        end = start + count
        stops = list(range(end, end + spare))
        if count > 1:
            forks = sequence.forks
            if end == len(sequence.tokens):
                forks = forks | {end - end % self._size: True}
            inner = sorted((at for at in forks if start < at < end), key=lambda at: not forks[at])
            stops += inner[: self.allocator.available]
        slots.saves = {at: self.allocator.allocate() for at in sorted(stops)}
        saves = [(at - start, slot) for at, slot in slots.saves.items()]
        if slots.latest is not None and slots.latest_at == start:
            source = slots.latest
        else:
            source = slots.own if start else NO_SLOT
        return source, [*saves, (count + spare, slots.own)]

    def advance(self, sequence: Sequence) -> None:
        """Keeps what a step saved, up to the tokens that were accepted."""
        slots, computed = self._slots[sequence], sequence.computed
        if computed in slots.saves:
            slots.own, slots.saves[computed] = slots.saves[computed], slots.own
        for at, slot in slots.saves.items():
            if at < computed and at % self._size == 0:
                self._retire(sequence, slots)
                self._publish(sequence, slots, slot, at)
            else:
                self.allocator.release([slot])
        slots.saves = {}
        if computed % self._size == 0:  # its slot becomes the snapshot, so that nothing is copied
            self._retire(sequence, slots)
            if self.allocator.available:
                self._publish(sequence, slots, slots.own, computed)
                slots.own = self.allocator.allocate()

    def release(self, sequence: Sequence) -> None:
        if slots := self._slots.pop(sequence, None):
            latest = [] if slots.latest is None else [slots.latest]
            self.allocator.release([slots.own, *latest, *slots.saves.values()])

    def _found(self, sequence: Sequence, reused: int) -> int | None:
        return self.allocator.find(sequence.digests[reused - 1]) if reused else None

    def _publish(self, sequence: Sequence, slots: _Slots, slot: int, at: int) -> None:
        self.allocator.publish(slot, sequence.digests[at // self._size - 1])
        slots.latest, slots.latest_at, slots.was_found = slot, at, False

    def _retire(self, sequence: Sequence, slots: _Slots) -> None:
        """Lets go of the last snapshot, which lives on only at a fork."""
        if (slot := slots.latest) is None:
            return
        likely = slots.was_found or self.allocator.users[slot] > 1
        if not likely and slots.latest_at not in sequence.forks:
            self.allocator.withdraw(slot)
        self.allocator.release([slot], likely or sequence.forks.get(slots.latest_at, False))
        slots.latest = None
