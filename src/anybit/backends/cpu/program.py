"""Captures a Graph as a native program, which runs a whole step in one call."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Self, assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anybit.backends.cpu import _native, attention, recurrent
from anybit.backends.cpu.attention import Caches
from anybit.backends.cpu.isa import instruction_set
from anybit.backends.cpu.kernels import _address, _matrix
from anybit.backends.cpu.memory import allocate, reserve
from anybit.backends.cpu.threads import thread_count
from anybit.backends.dispatch import dispatch_for
from anybit.ir import ops
from anybit.ir.attention import Cache
from anybit.ir.formula import Apply, Constant, Formula, Input, Reduce, numbered
from anybit.ir.graph import Graph
from anybit.ir.nodes import SECTIONS, Node, Op
from anybit.ir.step import Capacity, Chunk, embedded_rows, table_limits
from anybit.ir.values import Matrix, Update, Value

_TILE_ROWS = 16
# For each operation that keeps state: (op, caches, inputs, outputs) -> its native operation.
_STATEFUL: dict[type[Op], Callable[..., _native.Operation]] = {
    **attention.OPERATIONS,
    **recurrent.OPERATIONS,
}

_Update = tuple[Matrix, Matrix, Tensor | None]  # down, up with the shift as its bias, and the gains


class NativeProgram:
    fast_cache_dtype: ClassVar[str] = "mixed"

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        kv_cache_dtype: str,
        exact: bool,
        device: torch.device,
        caches_of: Self | None = None,
    ) -> None:
        self._graph = graph  # owns the weights that the program points at
        self._capacity = capacity
        self._exact = exact
        self._caches: Caches = (
            caches_of._caches if caches_of else Caches(graph, capacity, kv_cache_dtype)
        )
        self._buffers = _assign_buffers(graph, capacity)
        self._embeddings = {  # each in its token's row
            node.op: _buffer(capacity.tokens, node.outputs[0].width)
            for node in graph.nodes
            if isinstance(node.op, ops.Substitute)
        }
        self._captured = {False: self._capture(False)}  # by whether it ends at the hidden states
        self.section_seconds: dict[str, float] | None = None

    @staticmethod
    def dense_matrix(weight: Tensor, device: torch.device) -> Matrix:
        """Keeps a float weight in its own dtype, as [tile][column][16 rows]."""
        rows, cols = weight.shape
        if weight.dtype not in (torch.float16, torch.bfloat16):
            weight = weight.float()
        whole, tiles = rows // _TILE_ROWS, -(-rows // _TILE_ROWS)
        data = allocate(tiles * cols * _TILE_ROWS * weight.element_size()).view(weight.dtype)
        by_row = data.view(tiles, cols, _TILE_ROWS).transpose(1, 2)
        by_row[:whole] = weight[: whole * _TILE_ROWS].unflatten(0, (whole, _TILE_ROWS))
        if whole < tiles:
            by_row[whole] = 0
            by_row[whole, : rows % _TILE_ROWS] = weight[whole * _TILE_ROWS :]
        return Matrix(rows, cols, data, None)

    @staticmethod
    def pack_updates(
        updates: Sequence[Update | None], device: torch.device
    ) -> list[_Update | None]:
        def pack(update: Update) -> _Update:
            down, up = (NativeProgram.dense_matrix(m, device) for m in (update.down, update.up))
            return down, replace(up, bias=update.shift), update.gains

        return [pack(each) if each else None for each in updates]

    @staticmethod
    def page_bytes(cache: Cache, kv_cache_dtype: str) -> int:
        return Caches.page_bytes(cache, kv_cache_dtype)

    def run(
        self,
        chunks: Sequence[Chunk],
        adapters: Sequence[int] = (),
        embeddings: Tensor | None = None,
        hidden_states: bool = False,
    ) -> NDArray[np.float32]:
        self._caches.prepare(chunks)
        if embeddings is not None:
            rows = embedded_rows(self._graph, chunks, embeddings)
            for buffer in self._embeddings.values():
                buffer[rows] = embeddings.detach().to(buffer)
        if hidden_states not in self._captured:
            self._captured[hidden_states] = self._capture(hidden_states)
        (native, result), totals = self._captured[hidden_states], self.section_seconds
        seconds = native.run(
            chunks, adapters, thread_count(), totals is not None, embeddings is not None
        )
        if totals is not None:
            for section, spent in zip(SECTIONS, seconds, strict=True):
                totals[section] = totals.get(section, 0) + spent
        return result[: sum(chunk[3] for chunk in chunks)]

    def _capture(self, hidden_states: bool) -> tuple[_native.Program, NDArray[np.float32]]:
        """The program, and where it leaves its result."""
        graph, capacity = self._graph, self._capacity
        native = _native.Program(
            instruction_set(),
            capacity.tokens,
            capacity.outputs,
            *table_limits(graph, capacity),
            capacity.pages,
            self._caches.window_pages.count,
            self._caches.states.count,
        )
        nodes = graph.nodes[: graph.length(hidden_states)]
        for node in nodes:
            native.append(self._lower(node), SECTIONS.index(node.section))
        return native, self._buffers[nodes[-1].outputs[0]].numpy()

    def _lower(self, node: Node) -> _native.Operation:
        inputs = [self._value(each) for each in node.inputs]
        outputs = [self._value(each) for each in node.outputs]
        if lower := _STATEFUL.get(type(node.op)):
            return lower(node.op, self._caches, inputs, outputs)
        out, op = outputs[0], node.op
        assert isinstance(op, ops.Stateless)
        match op:
            case ops.Embed(table=table):
                first = table.part_of[0] if table.part_of else 0
                return _native.embed(self._weight(table), first, op.by_position, op.scale, out)
            case ops.Substitute():
                given = self._embeddings[op]
                width = given.shape[1]
                return _native.substitute(_native.Value(given.data_ptr(), width, width, False), out)
            case ops.Norm(weight=weight, bias=bias):
                vectors, centre = (_floats(weight), _floats(bias)), bias is not None
                return _native.norm(inputs[0], *vectors, len(weight), op.epsilon, centre, out)
            case ops.Linears():
                return _native.project(inputs[0], list(map(self._weight, op.weights)), outputs)
            case ops.HeadLinears():
                return _native.project_heads(inputs[0], self._weight(op.weight), out)
            case ops.Adapt():
                return _native.adapt(inputs[0], list(map(self._updates, op.updates)), outputs)
            case ops.Add():
                return _native.add(inputs[0], inputs[1], out)
            case ops.Activate():
                gate = inputs[1] if len(inputs) > 1 else _native.Value(0, 0, 0, False)
                return _native.activate(_native.Activation[op.kind], inputs[0], gate, out)
            case ops.SoftCap():
                return _native.soft_cap(inputs[0], op.cap, out)
            case ops.Elementwise():
                return _native.elementwise(_formula(op.formula, node.outputs[0].width), inputs, out)
            case ops.Concat():
                return _native.concat(inputs, out)
            case ops.Angles():
                axes = [] if op.axes is None else op.axes.tolist()
                return _native.angles(_floats(op.frequencies), axes, op.factor, out)
            case ops.Rope():
                return _native.rope(
                    inputs[0], inputs[1], op.head_dim, op.first, op.interleaved, out
                )
            case ops.TopK():
                return _native.top_k(inputs[0], inputs[1], op.group, out, outputs[1])
            case ops.Experts():
                (x, choices, shares), experts = inputs, list(map(self._expert, op.experts))
                activation = _formula(op.activation, op.experts[0].up.rows)
                return _native.experts(x, choices, shares, experts, op.first or 0, activation, out)
            case ops.SelectOutputs():
                return _native.select_outputs(inputs[0], out)
            case ops.Exchange(call=call):
                buffers = [self._buffers[each] for each in node.inputs + node.outputs]
                return _native.call_out(out, lambda rows: _exchange(call, buffers, rows))
        assert_never(op)

    def _expert(self, expert: ops.Expert) -> _native.Expert:
        layers = [
            _native.Layer(self._weight(each), self._updates(each.updates))
            for each in expert.matrices
        ]
        return _native.Expert(layers[:-1], layers[-1])

    def _value(self, value: Value) -> _native.Value:
        whole = value.whole or value
        address = self._buffers[whole][:, value.offset :].data_ptr()
        return _native.Value(address, value.width, whole.width, value.per_output)

    def _updates(self, updates: Sequence[_Update | None] | None) -> list[_native.Update | None]:
        def lowered(down: Matrix, up: Matrix, gains: Tensor | None) -> _native.Update:
            return _native.Update(self._weight(down), self._weight(up), _floats(gains))

        return [each and lowered(*each) for each in updates or ()]

    def _weight(self, matrix: Matrix) -> _native.Weight:
        bias = 0 if matrix.bias is None else _address(matrix.bias, torch.float32, matrix.rows)
        if matrix.spec is not None:
            spec, packed, order = matrix.spec, matrix.data, 0
            if spec.permuted:
                packed, columns = dispatch_for("cpu").split_order(spec, packed)
                order = _address(columns, torch.int32, spec.cols)
            native = _matrix(spec.unpermuted, packed)
            return _native.quantized_weight(*native, order, bias, self._exact)
        element = _native.Element[str(matrix.data.dtype).removeprefix("torch.")]
        return _native.dense_weight(matrix.rows, matrix.cols, element, matrix.data.data_ptr(), bias)


def _formula(formula: Formula, width: int) -> _native.Formula:
    numbers = numbered(formula)

    def lowered(term: Formula) -> _native.Term:
        match term:
            case Input(columns=columns):
                return _native.input_term(term.index, [] if columns is None else columns.tolist())
            case Constant(value=value):
                values = value.tolist() if isinstance(value, Tensor) else [value]
                return _native.constant_term(values)
            case Apply():
                operands = [numbers[each] for each in term.operands]
                return _native.apply_term(_native.Function[term.function], operands)
            case Reduce():
                function = _native.Function["add" if term.function == "sum" else "max"]
                return _native.reduce_term(function, numbers[term.operand], term.group)
        return _native.position_term()

    return _native.Formula(list(map(lowered, numbers)), width)


def _exchange(call: Callable[..., object], buffers: list[Tensor], rows: int) -> None:
    if rows:
        call(*(each[:rows] for each in buffers))


def _floats(vector: Tensor | None) -> int:
    return 0 if vector is None else _address(vector, torch.float32, len(vector))


def _buffer(rows: int, width: int) -> Tensor:
    return reserve(4 * rows * width).view(torch.float32).view(rows, width)


def _assign_buffers(graph: Graph, capacity: Capacity) -> dict[Value, Tensor]:
    """A buffer is reused only at the same width, since threads may be at different operations on
    different rows."""
    last_uses = {
        each.whole or each: index for index, node in enumerate(graph.nodes) for each in node.inputs
    }
    free: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    buffers: dict[Value, Tensor] = {}
    for index, node in enumerate(graph.nodes):
        in_place = {}
        if isinstance(node.op, ops.Adapt | ops.Substitute):
            in_place = dict(zip(node.outputs, node.inputs[-len(node.outputs) :], strict=True))
        buffers |= {new: buffers[old] for new, old in in_place.items()}
        for value in () if in_place else node.outputs:
            shape = capacity.outputs if value.per_output else capacity.tokens, value.width
            buffers[value] = free[shape].pop() if free[shape] else _buffer(*shape)
        for value in {each.whole or each for each in node.inputs} - {*in_place.values()}:
            if last_uses[value] == index:
                free[len(buffers[value]), value.width].append(buffers[value])
    return buffers
