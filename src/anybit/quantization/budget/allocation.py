"""Chooses a format for each weight, for the least estimated loss within a size of file."""

import heapq
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from anybit.errors import InputError
from anybit.quantization.budget.choices import Choice
from anybit.quantization.config import QuantConfig
from anybit.quantization.plan import Target, other_tensors
from anybit.quantization.rounding.grid import Grid
from anybit.quantization.writer import Writer

_TOLERANCE = 0.008  # below the budget; the header's estimate takes up the rest of 1%
_SIZE_STEPS = 4096

Option = tuple[int, float]  # bytes, and cost


class Budget:
    """Counts all of the writer's file: every tensor, and the header."""

    def __init__(
        self, model: nn.Module, targets: Sequence[Target], config: QuantConfig, writer: Writer
    ) -> None:
        """Refuses a budget that no choice can meet."""
        self._targets, self._writer = targets, writer
        self.weights = sum(each.numel() for each in other_tensors(model, targets).values())
        self.weights += sum(target.parameter.numel() for target in targets)
        self.bytes = int(config.size or (config.bits or 0) * self.weights / 8)
        choices = writer.choices(config)
        groups: dict[str, list[Target]] = defaultdict(list)
        for target in targets:
            groups[target.key if target.is_pinned else writer.group_of(target)].append(target)
        self._groups = list(groups.values())
        self.choices: dict[str, list[Choice]] = {}
        for group in (each for each in self._groups if not each[0].is_pinned):
            own = _possible(choices, group)
            self.choices |= {target.key: own for target in group}
        for key in (key for key, own in self.choices.items() if not own):
            raise InputError(f"No format can hold the shape of {key}. Skip that layer.")
        self._fixed = writer.other_bytes(targets, self.bytes)
        self._sizes = [
            [sum(self._size(each, grid) for each in group) for grid in self._grids(group[0])]
            for group in self._groups
        ]
        self.smallest = self._fixed + sum(map(min, self._sizes))
        self.largest = self._fixed + sum(map(max, self._sizes))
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
        """`costs` has one for each of `choices`."""
        options = []
        for group, sizes in zip(self._groups, self._sizes, strict=True):
            own = [[0.0] if target.is_pinned else costs[target.key] for target in group]
            options.append(list(zip(sizes, map(sum, zip(*own, strict=True)), strict=True)))
        choices = choose(options, self.bytes - self._fixed, int(_TOLERANCE * self.bytes))
        grids = {
            target.key: self._writer.final_grid(target, self._grids(target)[at])
            for group, at in zip(self._groups, choices, strict=True)
            for target in group
            if not target.is_pinned
        }
        chosen = [replace(each, grid=grids.get(each.key, each.grid)) for each in self._targets]
        if (spare := self.bytes - self.file_bytes(chosen)) > 0.01 * self.bytes:
            most = f"{max(target.grid.bits for target in chosen):g} bits need no more"
            reason = most if self.bytes > self.largest else "there are few layers"
            warnings.warn(
                f"The file will be {spare / self.bytes:.1%} below the budget, since {reason}.",
                stacklevel=2,
            )
        return chosen

    def file_bytes(self, targets: Sequence[Target]) -> int:
        return self._fixed + sum(self._size(target, target.grid) for target in targets)

    def _size(self, target: Target, grid: Grid) -> int:
        data = grid.stored_bytes(target.shape) or 0
        return data + self._writer.header_bytes(target, grid, self.bytes)

    def _grids(self, target: Target) -> list[Grid]:
        return (
            [target.grid] if target.is_pinned else [each.grid for each in self.choices[target.key]]
        )


def _possible(choices: Sequence[Choice], group: Sequence[Target]) -> list[Choice]:
    """One that is like a grid which cannot hold these shapes is measured by itself."""
    shapes = {each.shape for each in group}

    def holds(grid: Grid) -> bool:
        return all(map(grid.stored_bytes, shapes))

    found = (each for each in choices if holds(each.grid))
    return [each if holds(each.like or each.grid) else Choice(each.grid) for each in found]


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
