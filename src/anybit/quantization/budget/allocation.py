"""Chooses a format for each weight, for the least estimated loss within a size of file."""

import heapq
import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from anybit.errors import InputError
from anybit.formats import Scheme
from anybit.formats.state import SPEC_SUFFIX, part_key
from anybit.quantization.budget.costs import CHOICES
from anybit.quantization.config import QuantConfig
from anybit.quantization.plan import Target, other_tensors

_TOLERANCE = 0.008  # below the budget; the header's estimate takes up the rest of 1%
_FILE_OVERHEAD = 64
_RENAMING = 16  # Transformers saves float experts under their older names, which are longer
_SIZE_STEPS = 4096

Option = tuple[int, float]  # bytes, and cost


class Budget:
    """Counts all of model.safetensors: every tensor, and the header."""

    def __init__(self, model: nn.Module, targets: Sequence[Target], config: QuantConfig) -> None:
        """Refuses a budget that no choice can meet."""
        self.targets, others = targets, other_tensors(model, targets)
        self.weights = sum(each.numel() for each in others.values())
        self.weights += sum(target.parameter.numel() for target in targets)
        self.bytes = int(config.size or (config.bits or 0) * self.weights / 8)
        self._fixed = _FILE_OVERHEAD + sum(
            self._entry(key, each.shape, each.nbytes) + _RENAMING * (".experts." in key)
            for key, each in _as_saved(model, others).items()
        )
        self.sizes = [[self._size(target, each) for each in _choices(target)] for target in targets]
        self.smallest = self._fixed + sum(map(min, self.sizes))
        self.largest = self._fixed + sum(map(max, self.sizes))
        if self.bytes < self.smallest:
            megabytes = math.ceil(self.smallest / 1e4) / 100
            bits = math.ceil(800 * self.smallest / self.weights) / 100
            raise InputError(
                f"The budget is {self.bytes / 1e6:,.2f} MB, and the smallest possible size is "
                f"{megabytes:,.2f} MB ({self.smallest:,} bytes, {bits:.2f} bits a weight). Raise it"
                + (
                    ", or skip and override fewer layers."
                    if config.skip or config.overrides
                    else "."
                )
            )

    def spend(self, costs: Mapping[str, Sequence[float]]) -> list[Target]:
        """`costs` has one for each of CHOICES, for every target that is not pinned."""
        options = [
            list(zip(sizes, [0.0] if target.is_pinned else costs[target.key], strict=True))
            for target, sizes in zip(self.targets, self.sizes, strict=True)
        ]
        choices = choose(options, self.bytes - self._fixed, int(_TOLERANCE * self.bytes))
        chosen = [
            replace(target, scheme=_choices(target)[at])
            for target, at in zip(self.targets, choices, strict=True)
        ]
        if (spare := self.bytes - self.file_bytes(chosen)) > 0.01 * self.bytes:
            reason = "8 bits need no more" if self.bytes > self.largest else "there are few layers"
            warnings.warn(
                f"The file will be {spare / self.bytes:.1%} below the budget, since {reason}.",
                stacklevel=2,
            )
        return chosen

    def file_bytes(self, targets: Sequence[Target]) -> int:
        return self._fixed + sum(self._size(target, target.scheme) for target in targets)

    def _size(self, target: Target, scheme: Scheme) -> int:
        spec = target.spec(scheme)
        key = max((f"{name}.weight" for name in target.layers), key=len)
        size = self._entry(key + SPEC_SUFFIX, [len(spec.json)], len(spec.json))
        for name, (shape, dtype) in spec.parts.items():
            size += self._entry(part_key(key, name), shape, math.prod(shape) * dtype.itemsize)
        return size

    def _entry(self, key: str, shape: Iterable[int], size: int) -> int:
        """At least what safetensors takes for one tensor."""
        end = 10 ** len(str(self.bytes)) - 1
        entry = {key: {"dtype": "BF16", "shape": list(shape), "data_offsets": [end, end]}}
        return size + len(json.dumps(entry, separators=(",", ":"))) - 1


def _as_saved(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Transformers saves fused experts one by one, which lengthens the header."""
    if not hasattr(model, "save_pretrained") or all(each.dim() < 3 for each in tensors.values()):
        return tensors
    from transformers import PreTrainedModel
    from transformers.core_model_loading import revert_weight_conversion

    if not isinstance(model, PreTrainedModel):
        return tensors
    shapes = {key: torch.empty_like(each, device="meta") for key, each in tensors.items()}
    return dict(revert_weight_conversion(model, shapes))


def _choices(target: Target) -> Sequence[Scheme]:
    return [target.scheme] if target.is_pinned else CHOICES


def choose(options: Sequence[Sequence[Option]], room: int, tolerance: int) -> list[int]:
    """One option for each item, that together fill `room` to within `tolerance` if they can."""
    if sum(max(own)[0] for own in options) <= room:
        return [own.index(max(own)) for own in options]
    chosen, spare = _best_value_first(options, room)
    return chosen if spare <= tolerance else _knapsack(options, room, tolerance)


def _best_value_first(options: Sequence[Sequence[Option]], room: int) -> tuple[list[int], int]:
    """Also returns the bytes that are left, which are many only in a model of few layers."""
    chosen = [own.index(min(own)) for own in options]
    room -= sum(min(own)[0] for own in options)

    def push_best_upgrade(item: int) -> None:
        size, cost = options[item][chosen[item]]
        moves = [(s - size, c - cost, at) for at, (s, c) in enumerate(options[item])]
        if rates := [(c / s, s, item, at) for s, c, at in moves if 0 < s <= room and c < 0]:
            heapq.heappush(upgrades, min(rates))

    upgrades: list[tuple[float, int, int, int]] = []
    for item in range(len(options)):
        push_best_upgrade(item)
    while upgrades:
        _, size, item, at = heapq.heappop(upgrades)
        if size <= room:
            chosen[item], room = at, room - size
        push_best_upgrade(item)
    return chosen, room


def _knapsack(options: Sequence[Sequence[Option]], room: int, tolerance: int) -> list[int]:
    """Item by item, keeps the cheapest choices so far for each narrow range of sizes."""
    room -= sum(min(own)[0] for own in options)
    sizes, costs, trail = np.zeros(1, np.int64), np.zeros(1), []
    for own in options:
        sizes = np.add.outer(sizes, [size - min(own)[0] for size, _ in own]).ravel()
        costs = np.add.outer(costs, [cost for _, cost in own]).ravel()
        ranges = -(-sizes * _SIZE_STEPS // max(room, 1))
        order = np.lexsort((costs, ranges))
        order = order[sizes[order] <= room]
        kept = order[np.unique(ranges[order], return_index=True)[1]]
        sizes, costs = sizes[kept], costs[kept]
        trail.append(kept)
    place = int(np.lexsort((costs, np.maximum(room - tolerance - sizes, 0)))[0])
    chosen = []
    for own, kept in zip(reversed(options), reversed(trail), strict=True):
        place, at = divmod(int(kept[place]), len(own))
        chosen.append(at)
    return chosen[::-1]
