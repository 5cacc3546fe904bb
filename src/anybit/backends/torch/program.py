"""Runs a Graph in plain torch, on any device, with that device's backend for quantized matrices.

Values are fp32 rows, as in the C++ engine. A faster program overrides single operations.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from anybit.backends.cpu.memory import reserve
from anybit.backends.dispatch import backend_for
from anybit.backends.torch.updates import StackedUpdates
from anybit.ir.batch import Batch, batch_of, flatten
from anybit.ir.graph import Graph, Matrix, Node, Update, Value
from anybit.ir.step import PAGE_TOKENS, Capacity, Chunk, table_limits

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
LARGEST_HALF = 65504.0
_QUERIES_AT_ONCE = 64  # bounds the memory of the scores

Expert = tuple[Matrix, Matrix, Matrix]


@dataclass(frozen=True)
class LayerCache:
    """entries: [keys and values, slots, heads, head_dim]. If they are int8, each head of each slot
    has a scale."""

    entries: Tensor
    scales: Tensor | None


class TorchProgram:
    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        kv_cache_dtype: str,
        exact: bool,
        device: torch.device,
    ) -> None:
        self.section_seconds: dict[str, float] | None = None
        self._graph, self._capacity, self._exact, self._device = graph, capacity, exact, device
        self._backend = backend_for(device)
        self._limits = table_limits(graph, capacity)
        self._settings = [self._prepare(node, kv_cache_dtype) for node in graph.nodes]
        self._last_uses = {
            each.whole or each: index
            for index, node in enumerate(graph.nodes)
            for each in node.inputs
        }
        self._is_adapting = False  # in the present step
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
    def head_page_bytes(head_dim: int, kv_cache_dtype: str) -> int:
        return 2 * PAGE_TOKENS * (head_dim + 4 if kv_cache_dtype == "int8" else 2 * head_dim)

    def run(self, chunks: Sequence[Chunk], adapters: Sequence[int] = ()) -> NDArray[np.float32]:
        self._check(chunks)
        # Whatever modes the caller is in must not reach a step.
        with torch.inference_mode(), torch._C._DisableAutocast():
            self._is_adapting = any(adapters)
            if self._is_adapting:
                owners = [own for own, (ids, *_) in zip(adapters, chunks, strict=True) for _ in ids]
                self._adapters[: len(owners)].copy_(torch.tensor(owners, device="cpu"))
            return self._to_host(self._logits(chunks)).numpy()

    def _to_host(self, logits: Tensor) -> Tensor:
        return logits.cpu()

    def _check(self, chunks: Sequence[Chunk]) -> None:
        (vocabulary, positions), capacity = self._limits, self._capacity
        for ids, first, pages, outputs in chunks:
            if not (
                0 <= first < first + len(ids) <= min(positions, len(pages) * PAGE_TOKENS)
                and 0 <= outputs <= len(ids)
                and 0 <= min(ids) <= max(ids) < vocabulary
                and 0 <= min(pages) <= max(pages) < capacity.pages
            ):
                raise ValueError("a chunk's tokens, positions or pages are out of range")

    def _logits(self, chunks: Sequence[Chunk]) -> Tensor:
        values, lengths, longest = flatten(chunks)
        return self._forward(batch_of(values.to(self._device), lengths, longest))

    def _forward(self, batch: Batch) -> Tensor:
        values: dict[Value, Tensor] = {}
        nodes, start = self._graph.nodes, time.perf_counter()
        for index, (node, settings) in enumerate(zip(nodes, self._settings, strict=True)):
            inputs = [
                values[each.whole].narrow(1, each.offset, each.width)
                if each.whole
                else values[each]
                for each in node.inputs
            ]
            result = getattr(self, f"_{node.operation}")(batch, *inputs, **settings)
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
        return values[nodes[-1].outputs[0]]

    def _prepare(self, node: Node, kv_cache_dtype: str) -> dict[str, Any]:
        """The arguments of the node's operation, on the device."""
        settings: dict[str, Any] = {
            name: each.to(self._device) if isinstance(each, Tensor) else each
            for name, each in node.settings.items()
        }
        if node.operation == "attention":
            head_dim = settings["head_dim"]
            # One page more than the scheduler hands out, for the tokens that pad a captured step.
            shape = 2, (self._capacity.pages + 1) * PAGE_TOKENS, node.inputs[1].width // head_dim
            entries = self._reserve((*shape, head_dim), getattr(torch, kv_cache_dtype))
            scales = self._reserve(shape, torch.float32) if kv_cache_dtype == "int8" else None
            settings["cache"] = LayerCache(entries, scales)
            settings["window"] = min(settings["window"] or self._limits[1], self._limits[1])
        return settings

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._device.type == "cpu":
            return reserve(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self._device)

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

    def _embed(self, batch: Batch, table: Matrix, scale: float, by_position: bool) -> Tensor:
        rows = batch.positions if by_position else batch.tokens
        if table.spec is None:
            x = table.data.index_select(0, rows).float()
        else:
            x = self._backend.dequantize(table.spec, table.data, rows)
        return x if scale == 1 else x * scale

    def _embed_part(self, batch: Batch, table: Matrix, scale: float) -> Tensor:
        rows = batch.tokens - (table.part_of[0] if table.part_of else 0)
        held = rows.clamp(0, table.rows - 1)
        x = self._embed(replace(batch, tokens=held), table, scale, False)
        return x.masked_fill((held != rows)[:, None], 0)

    def _norm(
        self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        runs = x.unflatten(1, (-1, len(weight)))
        if bias is None:
            return functional.rms_norm(runs, [len(weight)], weight, epsilon).flatten(1)
        return functional.layer_norm(runs, [len(weight)], weight, bias, epsilon).flatten(1)

    def _linears(self, batch: Batch, x: Tensor, weights: Sequence[Matrix]) -> list[Tensor]:
        return [self._product(x, each) for each in weights]

    def _adapt(
        self,
        batch: Batch,
        x: Tensor,
        *products: Tensor,
        updates: Sequence[StackedUpdates],
        per_output: bool,
    ) -> list[Tensor]:
        if not self._is_adapting:
            return list(products)
        adapters = self._adapters[batch.output_rows] if per_output else self._adapters[: len(x)]
        return [each.apply(x, y, adapters) for each, y in zip(updates, products, strict=True)]

    def _exchange(
        self,
        batch: Batch,
        *inputs: Tensor,
        call: Callable[..., object],
        width: int,
        per_output: bool,
    ) -> Tensor:
        rows = batch.output_rows if per_output else batch.tokens
        output = rows.new_empty(len(rows), width, dtype=torch.float32)
        if len(rows):
            call(*inputs, output)
        return output

    def _add(self, batch: Batch, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def _activate(
        self, batch: Batch, x: Tensor, times: Tensor | None = None, *, kind: str
    ) -> Tensor:
        y = ACTIVATIONS[kind](x)
        return y if times is None else y.mul_(times)

    def _soft_cap(self, batch: Batch, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh_().mul_(cap)

    def _angles(self, batch: Batch, frequencies: Tensor, factor: float) -> Tensor:
        angles = batch.positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * factor

    def _rope(self, batch: Batch, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        cos, sin = angles[:, None].chunk(2, -1)
        half = cos.shape[-1]
        a, b, rest = x.unflatten(1, (-1, head_dim)).split([half, half, head_dim - 2 * half], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).flatten(1)

    def _select_outputs(self, batch: Batch, x: Tensor) -> Tensor:
        return x.index_select(0, batch.output_rows)

    def _attention(
        self,
        batch: Batch,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        head_dim: int,
        scale: float,
        window: int,
        softcap: float | None,
        cache: LayerCache,
    ) -> Tensor:
        new = torch.stack([k, v]).unflatten(2, (-1, head_dim)).clamp(-LARGEST_HALF, LARGEST_HALF)
        if cache.scales is not None:
            scales = cache.scales[:, batch.slots] = new.abs().amax(-1).clamp(min=1e-20) / 127
            new = (new / scales[..., None]).round()
        cache.entries[:, batch.slots] = new.to(cache.entries.dtype)

        queries = (q * scale).unflatten(1, (new.shape[2], -1, head_dim))
        starts, positions, outputs = batch.span_starts.tolist(), batch.positions.tolist(), []
        for start, end, pages in zip(starts, starts[1:], batch.span_pages.tolist(), strict=False):
            oldest = max(0, positions[start] + 1 - window)
            seen = torch.arange(oldest, positions[end - 1] + 1, device=q.device)
            slots = batch.pages[pages + seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
            entries = cache.entries[:, slots].float()
            if cache.scales is not None:
                entries *= cache.scales[:, slots, :, None]
            for first in range(start, end, _QUERIES_AT_ONCE):
                rows = slice(first, min(end, first + _QUERIES_AT_ONCE))
                scores = torch.einsum("qhgd,khd->hgqk", queries[rows], entries[0])
                scores = self._soft_cap(batch, scores, softcap) if softcap else scores
                ages = batch.positions[rows, None] - seen
                scores = scores.masked_fill((ages < 0) | (ages >= window), -math.inf)
                outputs.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), entries[1]))
        return torch.cat(outputs).flatten(1)

    def _experts(
        self,
        batch: Batch,
        x: Tensor,
        logits: Tensor,
        experts: Sequence[Expert],
        top_k: int,
        renormalize: bool,
        kind: str,
    ) -> Tensor:
        choices, shares = _route(logits, top_k, renormalize)
        outputs = self._chosen_experts(x, choices, experts, kind)
        return (outputs.view(len(x), top_k, -1) * shares[..., None]).sum(1)

    def _experts_part(
        self,
        batch: Batch,
        x: Tensor,
        logits: Tensor,
        first: int,
        experts: Sequence[Expert],
        top_k: int,
        renormalize: bool,
        kind: str,
    ) -> Tensor:
        choices, shares = _route(logits, top_k, renormalize)
        here = ((first <= choices) & (choices < first + len(experts))).nonzero(as_tuple=True)
        outputs = x.new_zeros(len(x), top_k, x.shape[1])
        if len(here[0]):
            outputs[here] = self._chosen_experts(
                x[here[0]], choices[here][:, None] - first, experts, kind
            )
        return (outputs * shares[..., None]).sum(1)

    def _chosen_experts(
        self, x: Tensor, choices: Tensor, experts: Sequence[Expert], kind: str
    ) -> Tensor:
        """A row for each choice. They are sorted by expert, so that each is one product."""
        sorted_choices, order = choices.flatten().cpu().sort(stable=True)
        order, outputs = order.to(x.device), x.new_empty(choices.numel(), x.shape[1])
        used, counts = sorted_choices.unique_consecutive(return_counts=True)
        for index, rows in zip(used.tolist(), order.split(counts.tolist()), strict=True):
            (gate, up, down), inputs = experts[index], x[rows // choices.shape[1]]
            inner = ACTIVATIONS[kind](self._product(inputs, gate)) * self._product(inputs, up)
            outputs[rows] = self._product(inner, down)
        return outputs


def _route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares."""
    best, choices = logits.topk(top_k)
    return choices, best.softmax(1) if renormalize else logits.softmax(1).gather(1, choices)
