"""Runs a Graph on a GPU: Triton's kernels where they matter, and a captured graph for decoding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from anybit.backends.torch.program import Stateful, TorchProgram
from anybit.backends.triton import attention, capture, kernels, recurrent, rowwise
from anybit.backends.triton.elementwise import TritonFormula
from anybit.backends.triton.launch import is_turing, power_of_two
from anybit.backends.triton.matmul import dense, products, rounding
from anybit.backends.triton.matmul.experts import Bank
from anybit.ir import ops
from anybit.ir.batch import Batch, batch_of, flatten, most_values
from anybit.ir.graph import Graph
from anybit.ir.step import Capacity, Chunk
from anybit.ir.values import Matrix

# Past this many tokens a step lasts long enough to hide its launches.
_MOST_CAPTURED = 64
# Past this many choices for each expert, sorting them to read each expert once is worth a sync.
_CHOICES_FOR_EACH_EXPERT = 2
# Of a matrix's largest weight. At the least, fp16 moves no weight by more than 2^-18 of that.
_HALF_RANGE = 2.0**-7, 65504.0


class TritonProgram(TorchProgram):
    _stateful: ClassVar[Stateful] = {
        **TorchProgram._stateful,
        **attention.OPERATIONS,
        **recurrent.OPERATIONS,
    }
    _formula_type = TritonFormula

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        kv_cache_dtype: str,
        exact: bool,
        device: torch.device,
        caches_of: Self | None = None,
    ) -> None:
        super().__init__(graph, capacity, kv_cache_dtype, exact, device, caches_of)
        self._recorder = capture.recorder_for(device)
        self._replays: dict[int, Callable[[], Tensor]] = {}  # by the number of tokens
        self._adapted_replays: dict[int, Callable[[], Tensor]] = {}
        self._most_captured = min(_MOST_CAPTURED, power_of_two(capacity.outputs))
        if any(isinstance(op, ops.Exchange) and not op.takes_padding for op in self._ops):
            self._most_captured = 0
        # Each mixture's banks, and the most tokens to use them for.
        self._banks: dict[ops.Experts, tuple[list[Bank], int]] = {}
        # A bank applies no updates, so with an adapter these mixtures wait for the host.
        self._adapted_experts: set[ops.Experts] = set()
        for node in graph.nodes:
            if isinstance(op := node.op, ops.Experts) and op.first is None:
                layers, most = list(zip(*(each.matrices for each in op.experts), strict=True)), 0
                if all(map(Bank.holds, layers)):
                    most = _CHOICES_FOR_EACH_EXPERT * len(op.experts) // node.inputs[1].width
                    self._banks[op] = list(map(Bank, layers)), most
                self._most_captured = min(self._most_captured, most)
                if any(each.updates for layer in layers for each in layer):
                    self._adapted_experts.add(op)
        # A captured step reads its Batch from here.
        size = most_values(self._most_captured, capacity.positions)
        self._inputs = torch.zeros(size, dtype=torch.int64, device=device)
        self._pinned: Tensor | None = None

    @staticmethod
    def dense_matrix(weight: Tensor, device: torch.device) -> Matrix:
        """Where there is no bf16, in fp16 if its range holds the weights. It has more digits."""
        if weight.dtype is torch.bfloat16 and weight.numel() and is_turing(device):
            least, most = map(float, weight.aminmax())
            if _HALF_RANGE[0] <= max(-least, most) <= _HALF_RANGE[1]:
                data = torch.empty(weight.shape, dtype=torch.float16, device=device)
                return Matrix(len(weight), weight.shape[1], data.copy_(weight), None)
        return TorchProgram.dense_matrix(weight, device)

    def _logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """A step in which every token needs logits is padded to a power of two, and replayed."""
        count = sum(len(chunk[0]) for chunk in chunks)
        size = power_of_two(count)
        if (
            self._recorder is None
            or self.section_seconds is not None
            or size > self._most_captured
            or self._embeddings
            or (self._is_adapting and self._adapted_experts)
            or sum(chunk[3] for chunk in chunks) < count
        ):
            return super()._logits(chunks)
        replays = self._adapted_replays if self._is_adapting else self._replays
        if size not in replays:  # on padding alone, since recording runs it and may advance a state
            replays[size] = self._recorded(self._recorder.record, self._padded([], size)())
        self._padded(chunks, size - count)
        return replays[size]()[:count]

    def _padded(self, chunks: Sequence[Chunk], padding: int) -> Callable[[], Batch]:
        """Puts a step where a captured one reads it. The result makes views of that."""
        chunks = [*chunks, *[self._caches.padding] * padding]
        values, lengths, longest = flatten(chunks, token_runs=True)
        self._inputs[: len(values)].copy_(values)
        return partial(batch_of, self._inputs, lengths, longest)

    def _dense_product(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._exact or (weight.dtype is not torch.float16 and is_turing(x.device)):
            return super()._dense_product(x, weight)
        if is_turing(x.device):
            halves, steps = rounding.to_float16(x)
            return dense.product(halves, weight.T).mul_(steps)
        largest = torch.finfo(weight.dtype).max
        rounded = x.clamp(-largest, largest).to(weight.dtype)
        return dense.product(rounded, weight.T)

    def _batched_product(self, x: Tensor, weights: Tensor) -> Tensor:
        # In fp16, its sums could overflow.
        if self._exact or weights.dtype is not torch.bfloat16 or is_turing(x.device):
            return super()._batched_product(x, weights)
        return (x.to(weights.dtype) @ weights.mT).float()

    def _linears(self, weights: Sequence[Matrix], x: Tensor) -> list[Tensor]:
        """Quantized matrices share the input's rounding, and for a few tokens one launch."""
        layers = [
            kernels.layer(each.spec, each.data, x, each.bias)
            for each in weights
            if each.spec is not None and not each.spec.permuted
        ]
        if len(layers) < len(weights):
            return super()._linears(weights, x)
        return products.forward(layers, x.contiguous(), self._exact)

    def _norm(self, op: ops.Norm, x: Tensor) -> Tensor:
        if len(op.weight) > rowwise.LONGEST_NORM:
            return super()._norm(op, x)
        return rowwise.norm(x, op.weight, op.bias, op.epsilon)

    def _add(self, a: Tensor, b: Tensor) -> Tensor:
        return rowwise.combine("add", a, b)

    def _activate(self, op: ops.Activate, x: Tensor, times: Tensor | None = None) -> Tensor:
        return rowwise.combine(op.kind, x, times)

    def _to_host(self, logits: Tensor) -> Tensor:
        """Through pinned memory, which takes a copy several times as fast."""
        if len(logits) > self._most_captured or logits.is_cpu:
            return logits.cpu()
        if self._pinned is None:
            shape = self._most_captured, logits.shape[1]
            self._pinned = torch.empty(shape, dtype=logits.dtype, device="cpu", pin_memory=True)
        return self._pinned[: len(logits)].copy_(logits)

    def _rope(self, op: ops.Rope, x: Tensor, angles: Tensor) -> Tensor:
        return rowwise.rope(x, angles, op.head_dim, op.first, op.interleaved)

    def _top_k(self, op: ops.TopK, keys: Tensor, scores: Tensor) -> list[Tensor]:
        if op.group > rowwise.LONGEST_TOP_K:
            return super()._top_k(op, keys, scores)
        return rowwise.top_k(keys, scores, op.k, op.group)

    def _chosen_experts(
        self, op: ops.Experts, x: Tensor, choices: Tensor, adapters: Tensor
    ) -> Tensor:
        banks, most = self._banks.get(op, ([], 0))
        if len(x) > most or (self._is_adapting and op in self._adapted_experts):
            return super()._chosen_experts(op, x, choices, adapters)
        *widening, down = banks
        inner = self._formulas[op]([each.multiply(x, choices) for each in widening], choices)
        return down.multiply(inner, choices)
