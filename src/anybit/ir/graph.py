"""The operations that an architecture is written in, recorded so that a backend can replay them.

A value is a row of floats for each token of a step. Every width is checked here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal, Protocol

from torch import Tensor

from anybit.errors import CheckpointError
from anybit.formats.spec import Spec

Section = Literal["attention", "mlp", "head"]
SECTIONS: tuple[Section, ...] = ("attention", "mlp", "head")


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
class Update:
    """An adapter turns a matrix's product y of x into gains * y + up @ down @ x + shift.

    All are fp32, on the CPU.
    """

    down: Tensor
    up: Tensor
    gains: Tensor | None
    shift: Tensor | None


class Peers(Protocol):
    """The other processes of a split model."""

    @property
    def parts(self) -> int:
        """How many share each matrix."""

    def gather(self, own: Tensor, whole: Tensor) -> None:
        """Fills `whole` with each one's columns, in order."""


@dataclass(frozen=True, eq=False)
class Value:
    width: int
    per_output: bool = False  # rows only for the tokens that need logits
    whole: "Value | None" = None  # if this is some columns of another value, from `offset` on
    offset: int = 0

    def split(self, *widths: int) -> list["Value"]:
        _require(sum(widths) == self.width and self.whole is None, "a fused projection")
        return [
            Value(width, self.per_output, self, sum(widths[:i])) for i, width in enumerate(widths)
        ]


@dataclass(frozen=True)
class Node:
    operation: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    settings: dict[str, Any]
    section: Section


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    section: Section = "head"  # what the operations that follow count towards, when timed
    peers: Peers | None = None

    def embed(self, table: Matrix, scale: float = 1, by_position: bool = False) -> Value:
        if table.part_of:  # which gives zeros for the tokens that other processes hold
            return self._total(self._one("embed_part", (), table.cols, table=table, scale=scale))
        return self._one("embed", (), table.cols, table=table, scale=scale, by_position=by_position)

    def norm(self, x: Value, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Value:
        """RMS norm, or layer norm if there is a bias, over each run of len(weight) columns."""
        _require(
            x.width % len(weight) == 0 and (bias is None or len(bias) == len(weight)), "a norm"
        )
        return self._one("norm", (x,), x.width, weight=weight, bias=bias, epsilon=epsilon)

    def linears(self, x: Value, *weights: Matrix) -> tuple[Value, ...]:
        """Of a split matrix, each output has only this process's rows."""
        _require(
            x.whole is None and all(each.cols == x.width for each in weights), "a linear layer"
        )
        outputs = tuple(Value(each.rows, x.per_output) for each in weights)
        self.nodes.append(Node("linears", (x,), outputs, {"weights": weights}, self.section))
        adapted = [
            (y, each.updates) for y, each in zip(outputs, weights, strict=True) if each.updates
        ]
        if not adapted:
            return outputs
        # Each product is used up, so a program may change it in place.
        changed = {y: Value(y.width, x.per_output) for y, _ in adapted}
        settings = {"updates": [each for _, each in adapted], "per_output": x.per_output}
        self.nodes.append(
            Node("adapt", (x, *changed), (*changed.values(),), settings, self.section)
        )
        return tuple(changed.get(y, y) for y in outputs)

    def linear(self, x: Value, weight: Matrix) -> Value:
        """The whole output. `x` may be only this process's share of the columns."""
        (y,) = self.linears(self._gathered(x, weight.cols), weight)
        return self._gathered(y, weight.whole_rows)

    def add(self, a: Value, b: Value) -> Value:
        _require(a.width == b.width, "a residual")
        return self._one("add", (a, b), a.width)

    def activate(self, kind: str, x: Value, times: Value | None = None) -> Value:
        _require(times is None or times.width == x.width, "a gate")
        return self._one("activate", (x, times) if times else (x,), x.width, kind=kind)

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._one("soft_cap", (x,), x.width, cap=cap)

    def angles(self, frequencies: Tensor, factor: float) -> Value:
        """The cosines and sines of each token's position, for `rope`."""
        for node in self.nodes:
            if (
                node.settings.get("frequencies") is frequencies
                and node.settings["factor"] == factor
            ):
                return node.outputs[0]
        return self._one("angles", (), 2 * len(frequencies), frequencies=frequencies, factor=factor)

    def rope(self, x: Value, angles: Value, head_dim: int) -> Value:
        _require(x.width % head_dim == 0 and angles.width <= head_dim, "the rotary embedding")
        return self._one("rope", (x, angles), x.width, head_dim=head_dim)

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        head_dim: int,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Value:
        """Causal, over a cache of its own. A token sees `window` positions, itself included."""
        _require(k.width == v.width and k.width % head_dim == q.width % k.width == 0, "attention")
        return self._one(
            "attention",
            (q, k, v),
            q.width,
            head_dim=head_dim,
            scale=scale,
            window=window,
            softcap=softcap,
        )

    def experts(
        self,
        x: Value,
        router: Matrix,
        experts: Sequence[tuple[Matrix, Matrix, Matrix]],
        top_k: int,
        renormalize: bool,
        kind: str,
        first: int = 0,
    ) -> Value:
        """Each expert is a gated MLP: (gate, up, down). They may be only those from `first` on."""
        inner = experts[0][0].rows
        shapes = {tuple((each.rows, each.cols) for each in expert) for expert in experts}
        _require(shapes == {((inner, x.width), (inner, x.width), (x.width, inner))}, "the experts")
        _require(max(top_k, first + len(experts)) <= router.rows, "the router")
        logits = self.linear(x, router)
        settings = {"experts": experts, "top_k": top_k, "renormalize": renormalize, "kind": kind}
        if len(experts) == router.rows:
            return self._one("experts", (x, logits), x.width, **settings)
        return self._total(self._one("experts_part", (x, logits), x.width, first=first, **settings))

    def select_outputs(self, x: Value) -> Value:
        self.section = "head"
        selected = Value(x.width, per_output=True)
        self.nodes.append(Node("select_outputs", (x,), (selected,), {}, self.section))
        return selected

    def exchange(self, call: Callable[..., object], output: Value, *inputs: Value) -> Value:
        """Calls back with the rows of the inputs and of the output, in a step that has any."""
        settings = {"call": call, "width": output.width, "per_output": output.per_output}
        self.nodes.append(Node("exchange", inputs, (output,), settings, self.section))
        return output

    def _gathered(self, x: Value, width: int) -> Value:
        if self.peers is None or x.width == width:
            return x
        return self.exchange(self.peers.gather, Value(width, x.per_output), x)

    def _total(self, x: Value) -> Value:
        """Adds in the processes' order. An all-reduce's order would depend on the batch."""
        widths = [x.width] * (self.peers.parts if self.peers else 1)
        return reduce(self.add, self._gathered(x, sum(widths)).split(*widths))

    def _one(self, operation: str, inputs: tuple[Value, ...], width: int, **settings: Any) -> Value:
        output = Value(width, any(each.per_output for each in inputs))
        self.nodes.append(Node(operation, inputs, (output,), settings, self.section))
        return output


def _require(holds: bool, where: str) -> None:
    if not holds:
        raise CheckpointError(f"The sizes in config.json do not fit together, in {where}.")
