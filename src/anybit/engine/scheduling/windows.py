"""The blocks of layers with a sliding window, which a sequence gives up as the window passes."""

from dataclasses import dataclass

from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.sequence import Sequence


def window_blocks(window: int, step_tokens: int, block_size: int) -> int:
    """The most that one sequence holds at a time."""
    return -(-(window - 1) // block_size) + -(-(block_size - 1 + step_tokens) // block_size)


@dataclass
class _Table:
    blocks: list[int]  # numbered like the sequence's other blocks
    passed: int  # how many of the first were given up. No kernel reads their entries.


class Windows:
    """A prefix can be reused where the blocks of the window before its end are all still held."""

    def __init__(self, allocator: BlockAllocator, block_size: int, window: int) -> None:
        self.allocator, self.window = allocator, window
        self._size = block_size
        self._tables: dict[Sequence, _Table] = {}

    def clear(self) -> None:
        self.allocator.clear()
        self._tables = {}

    def resumable(self, digests: list[bytes]) -> list[bool]:
        """For each of a prefix's blocks, whether a sequence can go on from its end."""
        found, missing = [], -1
        for index, digest in enumerate(digests):
            if self.allocator.find(digest) is None:
                missing = index
            found.append(missing < self._first_seen(index + 1))
        return found

    def can_start(self, sequence: Sequence, reused: int, step_tokens: int) -> bool:
        found = self._found(sequence, reused)
        needed = min(
            -(-len(sequence.tokens) // self._size) - self._first_seen(reused),
            window_blocks(self.window, step_tokens, self._size),
        )
        in_use = sum(block in self.allocator.users for block in found)
        return needed - in_use <= self.allocator.available

    def start(self, sequence: Sequence, reused: int) -> None:
        found, passed = self._found(sequence, reused), self._first_seen(reused)
        for block in found:
            self.allocator.share(block)
        self._tables[sequence] = _Table([0] * passed + found, passed)

    def room(self, sequence: Sequence) -> int:
        """The length that it could grow to."""
        return (len(self._tables[sequence].blocks) + self.allocator.available) * self._size

    def grow(self, sequence: Sequence, tokens: int) -> list[int]:
        blocks = self._tables[sequence].blocks
        while len(blocks) * self._size < tokens:
            blocks.append(self.allocator.allocate())
        return blocks

    def advance(self, sequence: Sequence, filled: range) -> None:
        """Offers the blocks that a step has filled, and gives up those that it has passed."""
        table = self._tables[sequence]
        for index in filled:
            self.allocator.publish(table.blocks[index], sequence.digests[index])
        forks = [at // self._size for at, likely in sequence.forks.items() if likely]
        for index in range(table.passed, self._first_seen(filled.stop)):
            likely = any(self._first_seen(fork) <= index < fork for fork in forks)
            self.allocator.release([table.blocks[index]], likely)
            table.passed = index + 1

    def release(self, sequence: Sequence) -> None:
        if table := self._tables.pop(sequence, None):
            self.allocator.release(table.blocks[table.passed :])

    def _first_seen(self, blocks: int) -> int:
        """The first block that the token after so many blocks sees."""
        return max(0, blocks * self._size + 1 - self.window) // self._size

    def _found(self, sequence: Sequence, reused: int) -> list[int]:
        found = map(self.allocator.find, sequence.digests[self._first_seen(reused) : reused])
        return [block for block in found if block is not None]
