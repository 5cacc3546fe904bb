"""Runs a Graph on a GPU: Triton's kernels where they matter, and a captured graph for decoding."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from anybit.backends.torch.program import ACTIVATIONS, Expert, LayerCache, TorchProgram
from anybit.backends.triton import attention, capture, kernels, products, rowwise
from anybit.backends.triton.experts import Bank
from anybit.backends.triton.launch import power_of_two
from anybit.ir.batch import Batch, batch_of, flatten
from anybit.ir.graph import Graph, Matrix
from anybit.ir.step import PAGE_TOKENS, Capacity, Chunk

# Past this many tokens a step lasts long enough to hide its launches.
_MOST_CAPTURED = 64
# Past this many choices for each expert, sorting them to read each expert once is worth a sync.
_CHOICES_FOR_EACH_EXPERT = 2


class TritonProgram(TorchProgram):
    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        kv_cache_dtype: str,
        exact: bool,
        device: torch.device,
    ) -> None:
        super().__init__(graph, capacity, kv_cache_dtype, exact, device)
        self._recorder = capture.recorder_for(device)
        self._replays: dict[int, Callable[[], Tensor]] = {}  # by the number of tokens
        self._adapted_replays: dict[int, Callable[[], Tensor]] = {}
        self._most_captured = min(_MOST_CAPTURED, power_of_two(capacity.outputs))
        if any(node.operation == "exchange" for node in graph.nodes):  # which waits for the host
            self._most_captured = 0
        self._banks: dict[int, tuple[list[Bank], int]] = {}  # and the most tokens to use them for
        for settings in (node.settings for node in graph.nodes if node.operation == "experts"):
            experts, most = settings["experts"], 0
            if all(Bank.holds(each) for each in zip(*experts, strict=True)):
                most = _CHOICES_FOR_EACH_EXPERT * len(experts) // settings["top_k"]
                self._banks[id(experts)] = [Bank(each) for each in zip(*experts, strict=True)], most
            self._most_captured = min(self._most_captured, most)
        # A captured step reads its Batch from here: six entries for each token, and its pages.
        size = (self._most_captured + 1) * (8 + -(-capacity.positions // PAGE_TOKENS))
        self._inputs = torch.zeros(size, dtype=torch.int64, device=device)
        self._pinned: Tensor | None = None

    def _logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """A step in which every token needs logits is padded to a power of two, and replayed."""
        count = sum(len(chunk[0]) for chunk in chunks)
        size = power_of_two(count)
        if (
            self._recorder is None
            or self.section_seconds is not None
            or size > self._most_captured
            or sum(chunk[3] for chunk in chunks) < count
        ):
            return super()._logits(chunks)
        padding: Chunk = [0], 0, [self._capacity.pages], 1
        values, lengths, longest = flatten([*chunks, *[padding] * (size - count)], token_spans=True)
        self._inputs[: len(values)].copy_(values)
        replays = self._adapted_replays if self._is_adapting else self._replays
        if size not in replays:
            step = partial(self._forward, batch_of(self._inputs, lengths, longest))
            replays[size] = self._recorder.record(step)
        return replays[size]()[:count]

    def _dense_product(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._exact:
            return super()._dense_product(x, weight)
        largest = torch.finfo(weight.dtype).max
        rounded = x.clamp(-largest, largest).to(weight.dtype)
        if x.is_cuda and weight.dtype.itemsize == 2:  # the sums may be beyond half precision
            return torch.mm(rounded, weight.T, out_dtype=torch.float32)
        return rounded.float() @ weight.T.float()

    def _linears(self, batch: Batch, x: Tensor, weights: Sequence[Matrix]) -> list[Tensor]:
        """Quantized matrices share the input's rounding, and for a few tokens one launch."""
        layers = [
            kernels.layer(each.spec, each.data, x, each.bias)
            for each in weights
            if each.spec is not None and not each.spec.permuted
        ]
        if len(layers) < len(weights):
            return super()._linears(batch, x, weights)
        return products.forward(layers, x.contiguous(), self._exact)

    def _norm(
        self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        if len(weight) > rowwise.LONGEST_NORM:
            return super()._norm(batch, x, weight, bias, epsilon)
        return rowwise.norm(x, weight, bias, epsilon)

    def _add(self, batch: Batch, a: Tensor, b: Tensor) -> Tensor:
        return rowwise.combine("add", a, b)

    def _activate(
        self, batch: Batch, x: Tensor, times: Tensor | None = None, *, kind: str
    ) -> Tensor:
        return rowwise.combine(kind, x, times)

    def _to_host(self, logits: Tensor) -> Tensor:
        """Through pinned memory, which takes a copy several times as fast."""
        if len(logits) > self._most_captured or logits.is_cpu:
            return logits.cpu()
        if self._pinned is None:
            shape = self._most_captured, logits.shape[1]
            self._pinned = torch.empty(shape, dtype=logits.dtype, device="cpu", pin_memory=True)
        return self._pinned[: len(logits)].copy_(logits)

    def _rope(self, batch: Batch, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        return attention.rope(x, angles, head_dim)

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
        return attention.attention(batch, q, k, v, scale, window, softcap, cache)

    def _chosen_experts(
        self, x: Tensor, choices: Tensor, experts: Sequence[Expert], kind: str
    ) -> Tensor:
        banks, most = self._banks.get(id(experts), ([], 0))
        if len(x) > most:
            return super()._chosen_experts(x, choices, experts, kind)
        gate, up, down = banks
        inner = ACTIVATIONS[kind](gate.multiply(x, choices)) * up.multiply(x, choices)
        return down.multiply(inner, choices)
