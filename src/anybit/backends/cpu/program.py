"""Captures a Graph as a native program, which runs a whole step in one call."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anybit.backends.cpu import _native
from anybit.backends.cpu.isa import instruction_set
from anybit.backends.cpu.kernels import _address, _matrix
from anybit.backends.cpu.memory import allocate, reserve
from anybit.backends.cpu.threads import thread_count
from anybit.backends.dispatch import dispatch_for
from anybit.ir.graph import SECTIONS, Graph, Matrix, Node, Update, Value
from anybit.ir.step import Capacity, Chunk, page_bytes, table_limits

_TILE_ROWS = 16

_Update = tuple[Matrix, Matrix, Tensor | None]  # down, up with the shift as its bias, and the gains


class NativeProgram:
    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        kv_cache_dtype: str,
        exact: bool,
        device: torch.device,
    ) -> None:
        self._graph = graph  # owns the weights that the program points at
        self._capacity = capacity
        self._kv_cache_dtype = kv_cache_dtype
        self._exact = exact
        self._page_bytes = page_bytes(NativeProgram, graph, kv_cache_dtype)
        self._cache = reserve(capacity.pages * self._page_bytes)
        self._cache_used = 0
        self._buffers = _assign_buffers(graph, capacity)
        self._native = _native.Program(
            instruction_set(),
            capacity.tokens,
            capacity.outputs,
            *table_limits(graph, capacity),
            capacity.pages,
        )
        for node in graph.nodes:
            self._native.append(self._lower(node), SECTIONS.index(node.section))
        self._logits = self._buffers[graph.nodes[-1].outputs[0]].numpy()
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
    def head_page_bytes(head_dim: int, kv_cache_dtype: str) -> int:
        return _native.head_page_bytes(head_dim, _native.Element[kv_cache_dtype])

    def run(self, chunks: Sequence[Chunk], adapters: Sequence[int] = ()) -> NDArray[np.float32]:
        totals = self.section_seconds
        seconds = self._native.run(chunks, adapters, thread_count(), totals is not None)
        if totals is not None:
            for section, spent in zip(SECTIONS, seconds, strict=True):
                totals[section] = totals.get(section, 0) + spent
        return self._logits[: sum(chunk[3] for chunk in chunks)]

    def _lower(self, node: Node) -> _native.Operation:
        s, inputs = node.settings, [self._value(each) for each in node.inputs]
        outputs = [self._value(each) for each in node.outputs]
        out = outputs[0]
        match node.operation:
            case "embed":
                return _native.embed(self._weight(s["table"]), 0, s["by_position"], s["scale"], out)
            case "embed_part":
                first = s["table"].part_of[0]
                return _native.embed(self._weight(s["table"]), first, False, s["scale"], out)
            case "norm":
                size, centre = len(s["weight"]), s["bias"] is not None
                return _native.norm(
                    inputs[0],
                    _floats(s["weight"]),
                    _floats(s["bias"]),
                    size,
                    s["epsilon"],
                    centre,
                    out,
                )
            case "linears":
                return _native.project(
                    inputs[0], [self._weight(each) for each in s["weights"]], outputs
                )
            case "adapt":
                updates = [[each and self._update(*each) for each in own] for own in s["updates"]]
                return _native.adapt(inputs[0], updates, outputs)
            case "exchange":
                call, buffers = (
                    s["call"],
                    [self._buffers[each] for each in node.inputs + node.outputs],
                )
                return _native.call_out(out, lambda rows: _exchange(call, buffers, rows))
            case "add":
                return _native.add(inputs[0], inputs[1], out)
            case "activate":
                gate = inputs[1] if len(inputs) > 1 else _native.Value(0, 0, 0, False)
                return _native.activate(_native.Activation[s["kind"]], inputs[0], gate, out)
            case "soft_cap":
                return _native.soft_cap(inputs[0], s["cap"], out)
            case "angles":
                return _native.angles(_floats(s["frequencies"]), s["factor"], out)
            case "rope":
                return _native.rope(inputs[0], inputs[1], s["head_dim"], out)
            case "select_outputs":
                return _native.select_outputs(inputs[0], out)
            case "attention":
                cache = self._cache.data_ptr() + self._cache_used
                heads = node.inputs[1].width // s["head_dim"]
                self._cache_used += heads * self.head_page_bytes(
                    s["head_dim"], self._kv_cache_dtype
                )
                window = min(s["window"] or self._capacity.positions, self._capacity.positions)
                element = _native.Element[self._kv_cache_dtype]
                q, k, v = inputs
                return _native.attention(
                    q,
                    k,
                    v,
                    s["head_dim"],
                    s["scale"],
                    s["softcap"] or 0,
                    window,
                    cache,
                    self._page_bytes,
                    element,
                    out,
                )
            case "experts" | "experts_part":
                experts = [_native.Expert(*map(self._weight, each)) for each in s["experts"]]
                kind = _native.Activation[s["kind"]]
                return _native.experts(
                    inputs[0],
                    inputs[1],
                    experts,
                    s.get("first", 0),
                    s["top_k"],
                    s["renormalize"],
                    kind,
                    out,
                )
        raise NotImplementedError(node.operation)

    def _value(self, value: Value) -> _native.Value:
        whole = value.whole or value
        address = self._buffers[whole][:, value.offset :].data_ptr()
        return _native.Value(address, value.width, whole.width, value.per_output)

    def _update(self, down: Matrix, up: Matrix, gains: Tensor | None) -> _native.Update:
        return _native.Update(self._weight(down), self._weight(up), _floats(gains))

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


def _exchange(call: Callable[..., object], buffers: list[Tensor], rows: int) -> None:
    if rows:
        call(*(each[:rows] for each in buffers))


def _floats(vector: Tensor | None) -> int:
    return 0 if vector is None else _address(vector, torch.float32, len(vector))


def _assign_buffers(graph: Graph, capacity: Capacity) -> dict[Value, Tensor]:
    """A buffer is reused only at the same width, since threads may be at different operations on
    different rows."""
    last_uses = {
        each.whole or each: index for index, node in enumerate(graph.nodes) for each in node.inputs
    }
    free: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    buffers: dict[Value, Tensor] = {}
    for index, node in enumerate(graph.nodes):
        in_place = (
            dict(zip(node.outputs, node.inputs[1:], strict=True))
            if node.operation == "adapt"
            else {}
        )
        buffers |= {new: buffers[old] for new, old in in_place.items()}
        for value in () if in_place else node.outputs:
            shape = capacity.outputs if value.per_output else capacity.tokens, value.width
            buffers[value] = (
                free[shape].pop()
                if free[shape]
                else reserve(4 * shape[0] * shape[1]).view(torch.float32).view(shape)
            )
        for value in {each.whole or each for each in node.inputs} - {*in_place.values()}:
            if last_uses[value] == index:
                free[len(buffers[value]), value.width].append(buffers[value])
    return buffers
