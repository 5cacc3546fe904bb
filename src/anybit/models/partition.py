"""Which part of a model one process holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Partition:
    """The layers are cut into stages, and within a stage each matrix's rows into parts.

    Columns are never cut. That takes four exchanges a layer where two would do, but each row is
    then computed just as one process computes it, whatever its format, groups or adapter.
    """

    part: int = 0
    parts: int = 1
    stage: int = 0
    stages: int = 1

    def rows(self, count: int) -> range:
        return _piece(count, self.part, self.parts)

    def sizes(self, *counts: int) -> list[int]:
        return [len(self.rows(count)) for count in counts]

    def layers(self, count: int) -> range:
        return _piece(count, self.stage, self.stages)


def _piece(count: int, index: int, pieces: int) -> range:
    return range(count * index // pieces, count * (index + 1) // pieces)
