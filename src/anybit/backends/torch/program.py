"""Runs a Graph in plain torch, on any device, with that device's backend for quantized matrices.

Values are fp32 rows. A faster program overrides single operations.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from anybit.backends.dispatch import backend_for
from anybit.backends.torch import attention, recurrent
from anybit.backends.torch.attention import Caches
from anybit.backends.torch.formula import ACTIVATIONS, TorchFormula
from anybit.backends.torch.updates import StackedUpdates
from anybit.ir import ops
from anybit.ir.attention import Cache
from anybit.ir.batch import Batch, batch_of, flatten
from anybit.ir.graph import Graph
from anybit.ir.nodes import Op
from anybit.ir.step import EMBEDDED, Capacity, Chunk, embedded_rows, table_limits
from anybit.ir.values import Matrix, Update, Value

# For each operation that keeps state: (op, caches, batch, *inputs) -> its output, or a list.
Stateful = Mapping[type[Op], Callable[..., Tensor | list[Tensor]]]


class TorchProgram:
    fast_cache_dtype: ClassVar[str] = "float16"
    _stateful: ClassVar[Stateful] = {**attention.OPERATIONS, **recurrent.OPERATIONS}
    _formula_type: ClassVar[type[TorchFormula]] = TorchFormula

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        kv_cache_dtype: str,
        exact: bool,
        device: torch.device,
        caches_of: Self | None = None,
    ) -> None:
        self.section_seconds: dict[str, float] | None = None
        self._graph, self._capacity, self._exact, self._device = graph, capacity, exact, device
        self._backend = backend_for(device)
        self._limits = table_limits(graph, capacity)
        self._ops = [_on_device(node.op, device) for node in graph.nodes]
        self._formulas: dict[Op, TorchFormula] = {}
        for node in graph.nodes:
            if isinstance(op := node.op, ops.Elementwise):
                self._formulas[op] = self._formula_type(op.formula, node.outputs[0].width, device)
            elif isinstance(op, ops.Experts):
                inner = op.experts[0].up.rows
                self._formulas[op] = self._formula_type(op.activation, inner, device)
        self._caches: Caches = (
            caches_of._caches if caches_of else Caches(graph, capacity, kv_cache_dtype, device)
        )
        self._last_uses = {
            each.whole or each: index
            for index, node in enumerate(graph.nodes)
            for each in node.inputs
        }
        self._is_adapting = False  # in the present step
        self._embeddings: tuple[list[int], Tensor] | None = None  # its rows, and their values
        # Each token's adapter, where a captured step finds it, with room for that step's padding.
        self._adapters = torch.zeros(2 * capacity.tokens, dtype=torch.int64, device=device)

    @staticmethod
    def dense_matrix(weight: Tensor, device: torch.device) -> Matrix:
        dtype = weight.dtype if weight.dtype in (torch.float16, torch.bfloat16) else torch.float32
        rows, cols = weight.shape
        data = torch.empty(rows, cols, dtype=dtype, device=device)
        return Matrix(rows, cols, data.copy_(weight.to(dtype)), None)

    @staticmethod
    def pack_updates(updates: Sequence[Update | None], device: torch.device) -> StackedUpdates:
        return StackedUpdates(updates, device)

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
        self._check(chunks, 0 if embeddings is None else EMBEDDED)
        # Whatever modes the caller is in must not reach a step.
        with torch.inference_mode(), torch._C._DisableAutocast():
            self._is_adapting, self._embeddings = any(adapters), None
            if self._is_adapting:
                owners = [own for own, (ids, *_) in zip(adapters, chunks, strict=True) for _ in ids]
                self._adapters[: len(owners)].copy_(torch.tensor(owners, device="cpu"))
            if embeddings is not None:
                self._embeddings = embedded_rows(self._graph, chunks, embeddings), embeddings
            if hidden_states:
                return self._step(chunks, hidden_states).cpu().numpy()
            return self._to_host(self._logits(chunks)).numpy()

    def _to_host(self, logits: Tensor) -> Tensor:
        return logits.cpu()

    def _check(self, chunks: Sequence[Chunk], least_token: int) -> None:
        for index, chunk in enumerate(chunks):
            if not (
                self._caches.can_run(chunk, index)
                and least_token <= min(chunk[0]) <= max(chunk[0]) < self._limits[0]
            ):
                raise ValueError("a chunk's tokens, positions or pages are out of range")

    def _logits(self, chunks: Sequence[Chunk]) -> Tensor:
        return self._step(chunks, hidden_states=False)

    def _step(self, chunks: Sequence[Chunk], hidden_states: bool) -> Tensor:
        values, lengths, longest = flatten(chunks)
        return self._forward(batch_of(values.to(self._device), lengths, longest), hidden_states)

    def _forward(self, batch: Batch, hidden_states: bool = False) -> Tensor:
        return self._finish(batch, {}, 0, self._graph.length(hidden_states))

    def _recorded(
        self, record: Callable[[Callable[[], Any]], Callable[[], Any]], batch: Batch
    ) -> Callable[[], Tensor]:
        """Repeats a step. An exchange runs on the host, so only what lies between is recorded."""
        values: dict[Value, Tensor] = {}
        actions: list[Callable[[], object]] = []
        first = 0
        for index, node in enumerate(self._graph.nodes):
            if isinstance(op := node.op, ops.Exchange):
                stretch = record(partial(self._run_nodes, batch, values, first, index))
                output = batch.tokens.new_zeros(len(batch.tokens), op.width, dtype=torch.float32)
                values, first = stretch() | {node.outputs[0]: output}, index + 1
                actions += [stretch, partial(op.call, *map(values.get, node.inputs), output)]
        last: Callable[[], Tensor] = record(
            partial(self._finish, batch, values, first, len(self._ops))
        )

        def replay() -> Tensor:
            for action in actions:
                action()
            return last()

        return replay

    def _finish(self, batch: Batch, values: dict[Value, Tensor], first: int, end: int) -> Tensor:
        return self._run_nodes(batch, values, first, end)[self._graph.nodes[end - 1].outputs[0]]

    def _run_nodes(
        self, batch: Batch, given: dict[Value, Tensor], first: int, end: int
    ) -> dict[Value, Tensor]:
        """From the values that are live before those nodes, to those that are live after."""
        values, nodes, start = dict(given), self._graph.nodes[:end], time.perf_counter()
        for index in range(first, end):
            node, op = nodes[index], self._ops[index]
            inputs = [
                values[each.whole].narrow(1, each.offset, each.width)
                if each.whole
                else values[each]
                for each in node.inputs
            ]
            result = self._apply(op, batch, *inputs)
            results = result if isinstance(result, list) else [result]
            values.update(zip(node.outputs, results, strict=True))
            for value in {each.whole or each for each in node.inputs}:
                if self._last_uses[value] == index:
                    del values[value]
            totals = self.section_seconds
            if totals is not None and (
                node is nodes[-1] or nodes[index + 1].section != node.section
            ):
                if self._device.type != "cpu":
                    torch.accelerator.synchronize(self._device)
                earlier, start = start, time.perf_counter()
                totals[node.section] = totals.get(node.section, 0) + start - earlier
        return values

    def _apply(self, op: Op, batch: Batch, *inputs: Tensor) -> Tensor | list[Tensor]:
        if stateful := self._stateful.get(type(op)):
            return stateful(op, self._caches, batch, *inputs)
        assert isinstance(op, ops.Stateless)
        match op:
            case ops.Linears():
                return self._linears(op.weights, *inputs)
            case ops.Norm():
                return self._norm(op, *inputs)
            case ops.Add():
                return self._add(*inputs)
            case ops.Rope():
                return self._rope(op, *inputs)
            case ops.Adapt():
                return self._adapt(op, batch, *inputs)
            case ops.Activate():
                return self._activate(op, *inputs)
            case ops.Elementwise():
                return self._formulas[op](inputs, batch.positions)
            case ops.Concat():
                return torch.cat(inputs, 1)
            case ops.HeadLinears():
                return self._head_linears(op.weight, *inputs)
            case ops.TopK():
                return self._top_k(op, *inputs)
            case ops.Experts():
                return self._experts(op, *inputs)
            case ops.Exchange():
                return _exchange(op, batch, *inputs)
            case ops.Embed():
                return self._embed(op, batch.positions if op.by_position else batch.tokens)
            case ops.Substitute():
                return self._substitute(*inputs)
            case ops.Angles():
                positions = (
                    batch.positions[:, None]
                    if op.axes is None
                    else batch.axis_positions.index_select(1, op.axes)
                )
                angles = positions * op.frequencies
                return torch.cat([angles.cos(), angles.sin()], 1) * op.factor
            case ops.SelectOutputs():
                return inputs[0].index_select(0, batch.output_rows)
            case ops.SoftCap():
                return (inputs[0] / op.cap).tanh_().mul_(op.cap)
        assert_never(op)

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.spec is not None:
            return self._backend.linear(matrix.spec, matrix.data, x, matrix.bias, self._exact)
        y = self._dense_product(x, matrix.data)
        return y if matrix.bias is None else y + matrix.bias

    def _dense_product(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype is torch.float32:
            return x @ weight.T
        pieces = weight.split(max(1, 2**22 // weight.shape[1]))
        return torch.cat([x @ each.float().T for each in pieces], 1)

    def _embed(self, op: ops.Embed, rows: Tensor) -> Tensor:
        table, held = op.table, rows
        if table.part_of or self._embeddings:
            rows = rows.clamp(min=0) - (table.part_of[0] if table.part_of else 0)
            held = rows.clamp(0, table.rows - 1)
        if table.spec is None:
            x = table.data.index_select(0, held).float()
        else:
            x = self._backend.dequantize(table.spec, table.data, held)
        x = x if op.scale == 1 else x * op.scale
        return x if held is rows else x.masked_fill((held != rows)[:, None], 0)

    def _substitute(self, x: Tensor) -> Tensor:
        if self._embeddings:
            rows, embeddings = self._embeddings
            x[rows] = embeddings.to(x)
        return x

    def _norm(self, op: ops.Norm, x: Tensor) -> Tensor:
        size = [len(op.weight)]
        runs = x.unflatten(1, (-1, *size))
        if op.bias is None:
            return functional.rms_norm(runs, size, op.weight, op.epsilon).flatten(1)
        return functional.layer_norm(runs, size, op.weight, op.bias, op.epsilon).flatten(1)

    def _linears(self, weights: Sequence[Matrix], x: Tensor) -> list[Tensor]:
        return [self._product(x, each) for each in weights]

    def _head_linears(self, weight: Matrix, x: Tensor) -> Tensor:
        heads = x.shape[1] // weight.cols
        inputs = x.unflatten(1, (heads, weight.cols)).transpose(0, 1)
        products = self._batched_product(inputs, weight.data.view(heads, -1, weight.cols))
        return products.transpose(0, 1).flatten(1).contiguous()

    def _batched_product(self, x: Tensor, weights: Tensor) -> Tensor:
        return x @ weights.float().mT

    def _adapt(self, op: ops.Adapt, batch: Batch, x: Tensor, *products: Tensor) -> list[Tensor]:
        if not self._is_adapting:
            return list(products)
        adapters = self._adapters[batch.output_rows] if op.per_output else self._adapters[: len(x)]
        return [each.apply(x, y, adapters) for each, y in zip(op.updates, products, strict=True)]

    def _add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def _activate(self, op: ops.Activate, x: Tensor, times: Tensor | None = None) -> Tensor:
        y = ACTIVATIONS[op.kind](x)
        return y if times is None else y.mul_(times)

    def _rope(self, op: ops.Rope, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles[:, None].chunk(2, -1)
        heads, width = x.unflatten(1, (-1, op.head_dim)), angles.shape[1]
        before, turning, after = heads.tensor_split([op.first, op.first + width], -1)
        pairs, axis = ((width // 2, 2), -1) if op.interleaved else ((2, width // 2), -2)
        a, b = turning.unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([before, turned, after], -1).flatten(1)

    def _top_k(self, op: ops.TopK, keys: Tensor, scores: Tensor) -> list[Tensor]:
        keys = keys.masked_fill(keys.isnan(), -math.inf).unflatten(1, (-1, op.group))
        places = keys.argsort(dim=2, descending=True, stable=True)[..., : op.k]
        picked = scores.unflatten(1, (-1, op.group)).gather(2, places)
        return [places.flatten(1).float().contiguous(), picked.flatten(1)]

    def _experts(self, op: ops.Experts, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        adapters, choices = self._adapters[: len(x)], choices.long()
        if op.first is None:
            outputs = self._chosen_experts(op, x, choices, adapters).view(*choices.shape, -1)
        else:
            choices, outputs = choices - op.first, x.new_zeros(*choices.shape, x.shape[1])
            tokens, ranks = ((choices >= 0) & (choices < len(op.experts))).nonzero(as_tuple=True)
            if len(tokens):
                outputs[tokens, ranks] = self._chosen_experts(
                    op, x[tokens], choices[tokens, ranks, None], adapters[tokens]
                )
        return (outputs * shares[..., None]).sum(1)

    def _chosen_experts(
        self, op: ops.Experts, x: Tensor, choices: Tensor, adapters: Tensor
    ) -> Tensor:
        """A row for each choice. They are sorted by expert, so that each is one product."""

        def product(x: Tensor, matrix: Matrix, tokens: Tensor) -> Tensor:
            y = self._product(x, matrix)
            updates: StackedUpdates | None = matrix.updates if self._is_adapting else None
            return updates.apply(x, y, adapters[tokens]) if updates else y

        sorted_choices, order = choices.flatten().cpu().sort(stable=True)
        order, outputs = order.to(x.device), x.new_empty(choices.numel(), x.shape[1])
        used, counts = sorted_choices.unique_consecutive(return_counts=True)
        for index, rows in zip(used.tolist(), order.split(counts.tolist()), strict=True):
            (*widening, down), tokens = op.experts[index].matrices, rows // choices.shape[1]
            inputs = x[tokens]
            inner = self._formulas[op]([product(inputs, each, tokens) for each in widening], tokens)
            outputs[rows] = product(inner, down, tokens)
        return outputs


def _on_device(op: Op, device: torch.device) -> Op:
    vectors = {name: each.to(device) for name, each in vars(op).items() if isinstance(each, Tensor)}
    return replace(op, **vectors) if vectors else op  # type: ignore[type-var]


def _exchange(op: ops.Exchange, batch: Batch, *inputs: Tensor) -> Tensor:
    rows = batch.output_rows if op.per_output else batch.tokens
    output = rows.new_empty(len(rows), op.width, dtype=torch.float32)
    if len(rows):
        op.call(*inputs, output)
    return output
