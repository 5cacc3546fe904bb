"""A model as a list of operations, which an architecture writes once and a program replays.

Every width is checked here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Protocol

from torch import Tensor

from anybit.ir import ops
from anybit.ir.attention import AttentionNodes
from anybit.ir.nodes import Node, require
from anybit.ir.values import Matrix, Table, Value


class Peers(Protocol):
    """The other processes of a split model."""

    @property
    def parts(self) -> int:
        """How many share each matrix."""

    def gather(self, own: Tensor, whole: Tensor) -> None:
        """Fills `whole` with each one's columns, in order."""


@dataclass
class Graph(AttentionNodes):
    """Its last value is its logits."""

    peers: Peers | None = None
    hidden_states: Value | None = None  # what a step may give in place of the logits

    def length(self, hidden_states: bool) -> int:
        """How many nodes a step runs."""
        if not hidden_states:
            return len(self.nodes)
        for count, node in enumerate(self.nodes, 1):
            if node.outputs[0] is self.hidden_states:
                return count
        raise ValueError("this graph has no hidden states")

    def embed(self, table: Table, scale: float = 1) -> Value:
        """Each token's embedding, or the one that the step gives in its place."""
        x = self._looked_up(table, scale, by_position=False)
        return self._one(ops.Substitute(), (x,), x.width)

    def embed_positions(self, table: Table) -> Value:
        return self._looked_up(table, 1, by_position=True)

    def norm(self, x: Value, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Value:
        require(x.width % len(weight) == 0 and (bias is None or len(bias) == len(weight)), "a norm")
        return self._one(ops.Norm(weight, bias, epsilon), (x,), x.width)

    def linears(self, x: Value, *weights: Matrix) -> tuple[Value, ...]:
        """Of a split matrix, each output has only this process's rows."""
        require(x.whole is None and all(each.cols == x.width for each in weights), "a linear layer")
        outputs = self._append(ops.Linears(weights), (x,), [each.rows for each in weights])
        adapted = {
            y: each.updates for y, each in zip(outputs, weights, strict=True) if each.updates
        }
        if not adapted:
            return outputs
        op = ops.Adapt(tuple(adapted.values()), x.per_output)
        results = self._append(op, (x, *adapted), [y.width for y in adapted])
        changed = dict(zip(adapted, results, strict=True))
        return tuple(changed.get(y, y) for y in outputs)

    def linear(self, x: Value, weight: Matrix) -> Value:
        """The whole output. `x` may be only this process's part of the columns."""
        (y,) = self.linears(self._gathered(x, weight.cols), weight)
        return self._gathered(y, weight.whole_rows)

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        """Views of its columns, which cost nothing."""
        require(sum(widths) == x.width and x.whole is None, "a fused projection")
        offsets = accumulate(widths, initial=0)
        return [Value(each, x.per_output, x, at) for each, at in zip(widths, offsets, strict=False)]

    def add(self, a: Value, b: Value) -> Value:
        require(a.width == b.width, "a residual")
        return self._one(ops.Add(), (a, b), a.width)

    def activate(self, kind: ops.Activation, x: Value, times: Value | None = None) -> Value:
        require(times is None or times.width == x.width, "a gate")
        return self._one(ops.Activate(kind), (x, times) if times else (x,), x.width)

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._one(ops.SoftCap(cap), (x,), x.width)

    def angles(self, frequencies: Tensor, factor: float) -> Value:
        """For `rope`. Layers with the same frequencies share them."""
        for node in self.nodes:
            op = node.op
            if isinstance(op, ops.Angles) and op.frequencies is frequencies and op.factor == factor:
                return node.outputs[0]
        return self._one(ops.Angles(frequencies, factor), (), 2 * len(frequencies))

    def rope(self, x: Value, angles: Value, head_dim: int) -> Value:
        require(x.width % head_dim == 0 and angles.width <= head_dim, "the rotary embedding")
        return self._one(ops.Rope(head_dim), (x, angles), x.width)

    def route(self, logits: Value, top_k: int, renormalize: bool) -> tuple[Value, Value]:
        """The choices and their shares, for `experts`."""
        require(top_k <= logits.width, "the router")
        choices, shares = self._append(ops.Route(top_k, renormalize), (logits,), [top_k, top_k])
        return choices, shares

    def experts(
        self,
        x: Value,
        choices: Value,
        shares: Value,
        experts: Sequence[ops.Expert],
        kind: ops.Activation,
        first: int = 0,
    ) -> Value:
        """In a split model, each process has only some, from `first` on."""
        inner = experts[0].gate.rows
        shapes = {tuple((each.rows, each.cols) for each in expert) for expert in experts}
        require(shapes == {((inner, x.width), (inner, x.width), (x.width, inner))}, "the experts")
        is_split = self.peers is not None and self.peers.parts > 1
        op = ops.Experts(tuple(experts), kind, first if is_split else None)
        y = self._one(op, (x, choices, shares), x.width)
        return self._total(y) if is_split else y

    def select_outputs(self, x: Value) -> Value:
        self.section = "head"
        selected = Value(x.width, per_output=True)
        self.nodes.append(Node(ops.SelectOutputs(), (x,), (selected,), self.section))
        return selected

    def exchange(self, call: Callable[..., object], output: Value, *inputs: Value) -> Value:
        """Calls back with the rows of the inputs and of the output, in a step that has any."""
        op = ops.Exchange(call, output.width, output.per_output)
        self.nodes.append(Node(op, inputs, (output,), self.section))
        return output

    def _looked_up(self, table: Table, scale: float, by_position: bool) -> Value:
        def rows_of(matrix: Matrix) -> Value:
            return self._one(ops.Embed(matrix, scale, by_position), (), matrix.cols)

        x = rows_of(table.matrix)
        if table.low_rank:
            codes, basis = table.low_rank
            x = self.add(x, self.linear(rows_of(codes), basis))
        return self._total(x) if table.matrix.part_of else x

    def _gathered(self, x: Value, width: int) -> Value:
        if self.peers is None or x.width == width:
            return x
        return self.exchange(self.peers.gather, Value(width, x.per_output), x)

    def _total(self, x: Value) -> Value:
        """Adds in the processes' order. An all-reduce's order would depend on the batch."""
        widths = [x.width] * (self.peers.parts if self.peers else 1)
        return reduce(self.add, self.split(self._gathered(x, sum(widths)), widths))
