"""Runs a trace beside the module that it came from, with Transformers' eager attention and experts.

Both have the same random weights, which show a wrong column or constant better than trained ones.
The run is longer than the traced one, and both take it in pieces, through their caches.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybit.backends.torch.program import TorchProgram
from anybit.integrations.tracing.dataflow import UntraceableError
from anybit.integrations.tracing.stand_ins import DISTINCT_EXPERTS, Skeleton, drawn_as
from anybit.ir.graph import Graph
from anybit.ir.ops import Expert
from anybit.ir.step import PAGE_TOKENS, Capacity
from anybit.ir.values import Matrix, Table
from anybit.models.experts import ExpertLayout
from anybit.models.traced import Trace

_PIECES = (11, 1)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_TOLERANCE = 1e-3  # of a token's logits' norm; rounding gives about 1e-6
# Where two experts nearly tie, rounding may choose another. A wrong graph fails on all weights.
_ATTEMPTS_WITH_EXPERTS = 6


def check(trace: Trace, skeleton: Skeleton, ids: Sequence[int]) -> set[str]:
    """`ids` are ordinary tokens, to draw from. Returns the names of the weights that it read."""
    count, errors = min(sum(_PIECES), trace.context), []
    # Gemma 4 leaves the scores' scale to its norms. Were attention sharp, rounding would grow
    # from layer to layer.
    attentions = (step["settings"] for step in trace.steps if step["op"] == "attention")
    sharpness = max((each["scale"] * each["head_dim"] ** 0.5 for each in attentions), default=1)
    has_choices = any(step["op"] == "top_k" for step in trace.steps)
    for seed in range(_ATTEMPTS_WITH_EXPERTS if has_choices else 2):
        skeleton.draw(seed, 1 / max(1, sharpness))
        tokens, weights = (
            np.random.default_rng(seed).choice(ids, count).tolist(),
            _Weights(skeleton),
        )
        cut = count - _PIECES[-1]
        expected = _eager_logits(skeleton.model, torch.tensor([tokens]), cut)
        pages = list(range(count // PAGE_TOKENS + 1))
        capacity = Capacity(count, count, count, len(pages))
        program = TorchProgram(
            trace.write(Graph(), weights), capacity, "float32", True, expected.device
        )
        pieces = (tokens[:cut], 0, pages, cut), (tokens[cut:], cut, pages, count - cut)
        found = torch.cat([torch.tensor(program.run([each])) for each in pieces])
        is_kept = expected > torch.finfo(torch.float32).min  # some models forbid tokens
        gaps, sizes = (
            (each.where(is_kept, 0)).norm(dim=1) for each in (found - expected, expected)
        )
        errors.append(float((gaps / sizes).max()))
        if errors[-1] < _TOLERANCE and is_kept.equal(found > torch.finfo(torch.float32).min):
            return weights.read
    raise UntraceableError(f"its trace's logits differ from Transformers' by {min(errors):.1%}")


def _eager_logits(model: Any, ids: Tensor, cut: int) -> Tensor:
    """Through its cache too, since a few models compute otherwise when they have one."""
    mask = torch.ones_like(ids)
    first = model(input_ids=ids[:, :cut], attention_mask=mask[:, :cut], use_cache=True)
    past = {name: first[name] for name in _CACHE_NAMES if name in first}
    if "position_ids" in inspect.signature(model.forward).parameters:  # as `generate` gives them
        past["position_ids"] = torch.arange(cut, ids.shape[1])[None]
    second = model(input_ids=ids[:, cut:], attention_mask=mask, use_cache=True, **past)
    return torch.cat([first.logits[0], second.logits[0]])


class _Weights:
    def __init__(self, skeleton: Skeleton) -> None:
        self.read: set[str] = set()
        self._skeleton = skeleton
        self._rearranged: dict[object, Matrix] = {}

    def vector(self, name: str, *shape: int) -> Tensor:
        self.read.add(name)
        return self._skeleton.vectors[name]

    def matrix(
        self, layer: str, rows: int, cols: int, bias: bool = False, transposed: bool = False
    ) -> Matrix:
        weight = self._stand_in(f"{layer}.weight")
        matrix = _matrix(weight.T if transposed else weight)
        return replace(matrix, bias=self.vector(f"{layer}.bias")) if bias else matrix

    def embedding(self, layer: str, rows: int, cols: int, tied: bool, head: str) -> Table:
        return Table(self.matrix(layer, rows, cols))

    def positions(self, layer: str, rows: int, cols: int, first: int) -> Table:
        return Table(_matrix(self._stand_in(f"{layer}.weight")[first:]))

    def head(
        self, embedding_layer: str, rows: int, cols: int, tied: bool, layer: str, bias: bool
    ) -> Matrix:
        return self.matrix(layer, rows, cols, bias)

    def experts(self, name: str, layout: ExpertLayout, hidden: int) -> list[Expert]:
        @cache
        def unbiased(index: int, layer: str) -> Matrix:
            fused = self._stand_in(f"{name}.{layout.fused_name(layer)}")
            return _matrix(layout.matrix(fused, layer, index))

        def matrix(index: int, layer: str) -> Matrix:
            plain = unbiased(index % DISTINCT_EXPERTS, layer)
            if not layout.has_bias:
                return plain
            biases = self.vector(f"{name}.{layout.fused_name(layer)}_bias")
            return replace(plain, bias=layout.rows(biases[index], layer))

        found = ([matrix(index, layer) for layer in layout.layers] for index in range(layout.count))
        return [Expert(gate[0] if gate else None, up, down) for *gate, up, down in found]

    def rearranged(
        self, layer: str, rows: int, cols: int, arrange: Callable[[Tensor], Tensor]
    ) -> Matrix:
        weight = self._stand_in(key := f"{layer}.weight")
        if (alike := (drawn_as(key), rows, cols, arrange)) not in self._rearranged:
            self._rearranged[alike] = _matrix(arrange(weight.index_select(0, torch.arange(rows))))
        return self._rearranged[alike]

    def _stand_in(self, key: str) -> Tensor:
        self.read.add(key)
        return self._skeleton.matrices[key]


def _matrix(weight: Tensor) -> Matrix:
    rows, cols = weight.shape
    return Matrix(rows, cols, weight, None)
