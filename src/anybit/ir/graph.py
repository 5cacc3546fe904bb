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
from anybit.ir.formula import Formula, Input, Position, numbered, softmax, width_of
from anybit.ir.nodes import Node, require
from anybit.ir.recurrent import RecurrentNodes
from anybit.ir.values import Matrix, Table, Value


class Peers(Protocol):
    """The other processes of a split model."""

    @property
    def parts(self) -> int:
        """How many share each matrix."""

    def gather(self, own: Tensor, whole: Tensor) -> None:
        """Fills `whole` with each one's columns, in order."""


@dataclass
class Graph(RecurrentNodes):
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

    def embed(self, table: Table, scale: float = 1, substitute: bool = True) -> Value:
        """Each token's embedding, or with `substitute` the one that the step gives in its place."""
        x = self._looked_up(table, scale, by_position=False)
        return self._one(ops.Substitute(), (x,), x.width) if substitute else x

    def embed_positions(self, table: Table) -> Value:
        return self._looked_up(table, 1, by_position=True)

    def norm(self, x: Value, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Value:
        require(x.width % len(weight) == 0 and (bias is None or len(bias) == len(weight)), "a norm")
        return self._one(ops.Norm(weight, bias, epsilon), (x,), x.width)

    def linears(self, x: Value, *weights: Matrix) -> tuple[Value, ...]:
        """Of a split matrix, each output has only this process's rows."""
        require(all(each.cols == x.width for each in weights), "a linear layer")
        x = self._contiguous(x)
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

    def head_linears(self, x: Value, weight: Matrix) -> Value:
        """`weight` is the heads' float matrices, one above another."""
        heads, rest = divmod(x.width, weight.cols)
        is_plain = weight.spec is None and weight.bias is None and weight.updates is None
        require(is_plain and not rest and weight.rows % heads == 0, "the heads' products")
        return self._one(ops.HeadLinears(weight), (x,), weight.rows)

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        """Views of its columns, which cost nothing."""
        require(sum(widths) == x.width, "a fused projection")
        places = zip(widths, accumulate(widths, initial=x.offset), strict=False)
        return [Value(width, x.per_output, x.whole or x, at) for width, at in places]

    def concat(self, *values: Value) -> Value:
        require(len({each.per_output for each in values}) == 1, "a concatenation")
        return self._one(ops.Concat(), values, sum(each.width for each in values))

    def elementwise(self, formula: Formula, *inputs: Value, width: int | None = None) -> Value:
        """`width` is needed only where no term shows it."""
        kinds = {each.per_output for each in inputs}
        if any(isinstance(each, Position) for each in numbered(formula)):
            kinds.add(False)
        width = width_of(formula, [each.width for each in inputs], width)
        require(width is not None and len(kinds) <= 1, "a formula")
        return self._one(ops.Elementwise(formula), inputs, width or 0)

    def add(self, a: Value, b: Value) -> Value:
        require(a.width == b.width, "a residual")
        return self._one(ops.Add(), (a, b), a.width)

    def activate(self, kind: ops.Activation, x: Value, times: Value | None = None) -> Value:
        require(times is None or times.width == x.width, "a gate")
        return self._one(ops.Activate(kind), (x, times) if times else (x,), x.width)

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._one(ops.SoftCap(cap), (x,), x.width)

    def angles(self, frequencies: Tensor, factor: float, axes: Tensor | None = None) -> Value:
        """For `rope`. Layers with the same frequencies share them."""
        for node in self.nodes:
            op = node.op
            if (
                isinstance(op, ops.Angles)
                and op.frequencies is frequencies
                and op.factor == factor
                and op.axes is axes
            ):
                return node.outputs[0]
        fits = axes is None or (axes.shape == frequencies.shape and {*axes.tolist()} <= {0, 1, 2})
        require(fits, "the rotary embedding")
        return self._one(ops.Angles(frequencies, factor, axes), (), 2 * len(frequencies))

    def rope(
        self, x: Value, angles: Value, head_dim: int, first: int = 0, interleaved: bool = False
    ) -> Value:
        fits = x.width % head_dim == angles.width % 2 == 0 <= first <= head_dim - angles.width
        require(fits, "the rotary embedding")
        return self._one(ops.Rope(head_dim, first, interleaved), (x, angles), x.width)

    def top_k(
        self, keys: Value, scores: Value, k: int, group: int | None = None
    ) -> tuple[Value, Value]:
        """The choices, as floats, and their scores. A group is all the columns unless given."""
        group = group or keys.width
        require(0 < k <= group and keys.width == scores.width and not keys.width % group, "a top-k")
        width = keys.width // group * k
        choices, picked = self._append(ops.TopK(k, group), (keys, scores), [width, width])
        return choices, picked

    def route(self, logits: Value, top_k: int, renormalize: bool) -> tuple[Value, Value]:
        """The choices and their shares, for `experts`: the softmax of all the logits, or with
        `renormalize` of the chosen ones."""
        require(top_k <= logits.width, "the router")
        if not renormalize:
            shares = self.elementwise(softmax(Input(0), logits.width), logits)
            return self.top_k(logits, shares, top_k)
        choices, best = self.top_k(logits, logits, top_k)
        return choices, self.elementwise(softmax(Input(0), top_k), best)

    def experts(
        self,
        x: Value,
        choices: Value,
        shares: Value,
        experts: Sequence[ops.Expert],
        kind: ops.Activation | Formula,
        first: int = 0,
    ) -> Value:
        """A formula's inputs are the gate's product, if there is one, and up's. In a split model,
        each process has only some experts, from `first` on."""
        inner, widening = experts[0].up.rows, len(experts[0].matrices) - 1
        if isinstance(kind, str):
            activation = Input(0).apply(kind) * Input(1) if widening == 2 else Input(0).apply(kind)
        else:
            activation = kind
        shapes = {tuple((each.rows, each.cols) for each in expert.matrices) for expert in experts}
        require(
            shapes == {(*[(inner, x.width)] * widening, (x.width, inner))}
            and width_of(activation, [inner] * widening) == inner
            and not any(isinstance(each, Position) for each in numbered(activation))
            and choices.width == shares.width
            and not x.per_output,
            "the experts",
        )
        is_split = self.peers is not None and self.peers.parts > 1
        op = ops.Experts(tuple(experts), activation, first if is_split else None)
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
        inputs = tuple(map(self._contiguous, inputs))
        self.nodes.append(Node(op, inputs, (output,), self.section))
        return output

    def _contiguous(self, x: Value) -> Value:
        return x if x.whole is None else self.concat(x)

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
