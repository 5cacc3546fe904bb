"""The list that a graph is. Each family of operations extends it with methods that append them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from anybit.errors import CheckpointError
from anybit.ir.values import Value

Section = Literal["attention", "mlp", "head"]
SECTIONS: tuple[Section, ...] = ("attention", "mlp", "head")


class Op:
    """An operation's settings and weights. Every program must have every operation."""


@dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    section: Section


@dataclass
class Nodes:
    nodes: list[Node] = field(default_factory=list)
    section: Section = "head"  # what the operations that follow count towards, when timed

    def _one(self, op: Op, inputs: tuple[Value, ...], width: int) -> Value:
        return self._append(op, inputs, [width])[0]

    def _append(
        self, op: Op, inputs: tuple[Value, ...], widths: Sequence[int]
    ) -> tuple[Value, ...]:
        per_output = any(each.per_output for each in inputs)
        outputs = tuple(Value(width, per_output) for width in widths)
        self.nodes.append(Node(op, inputs, outputs, self.section))
        return outputs


def require(holds: bool, where: str) -> None:
    if not holds:
        raise CheckpointError(f"The sizes in config.json do not fit together, in {where}.")
