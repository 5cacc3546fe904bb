"""What a graph's operations read and write: weights, and each token's rows."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from anybit.formats.spec import Spec


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight in its backend's layout. `spec` is None for a float one."""

    rows: int
    cols: int
    data: Tensor
    spec: Spec | None
    bias: Tensor | None = None
    updates: Any = None  # the adapters', in the program's layout
    part_of: tuple[int, int] | None = None  # of a split matrix: the first row here, and all rows

    @property
    def whole_rows(self) -> int:
        return self.part_of[1] if self.part_of else self.rows


@dataclass(frozen=True, eq=False)
class Table:
    """An embedding. With `low_rank`, a pair (codes, basis), row i gains basis @ codes[i]."""

    matrix: Matrix
    low_rank: tuple[Matrix, Matrix] | None = None


@dataclass(frozen=True, eq=False)
class Update:
    """An adapter turns a matrix's product y of x into gains * y + up @ down @ x + shift.

    All are fp32, on the CPU.
    """

    down: Tensor
    up: Tensor
    gains: Tensor | None = None
    shift: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Value:
    """A row of floats for each token of a step."""

    width: int
    per_output: bool = False  # rows only for the tokens that need logits
    whole: "Value | None" = None  # if this is some columns of another value, from `offset` on
    offset: int = 0
