"""What a module computes for one token, column by column.

Every node has a run of columns in one numbering. A tensor of the module is shadowed by *cells*, an
integer array of its shape that names each element's column and token. So a reshape or a slice is no
node at all, and an operation that mixes tokens shows as cells that do not line up.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOKENS = 5  # in the traced run; a length that models use for nothing else
AXES = 3  # of positions, where images have heights and widths; column 3 is the plain position
_SHIFT = 40
_EVERY_TOKEN = TOKENS << _SHIFT  # in place of a token, in the cells of what is the same for all
_OWN_TOKEN = np.arange(TOKENS)[:, None] << _SHIFT
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}

Cells = NDArray[np.int64]
Columns = NDArray[np.int64]  # one token's


class UntraceableError(Exception):
    """Its message ends a sentence that begins with the module's name."""


class Level(IntEnum):
    """What a node depends on."""

    WEIGHTS = 0
    POSITION = 1
    TOKENS = 2


@dataclass(eq=False)
class Node:
    op: str
    start: int
    width: int
    level: Level
    stored: list[range | Columns] = field(default_factory=list)  # its operands
    sources: set["Node"] = field(default_factory=set)
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> Columns:
        return np.arange(self.start, self.start + self.width)

    def operand(self, index: int, at: Columns | None = None) -> Columns:
        """With `at`, only what those columns of this node read."""
        stored = self.stored[index]
        if not isinstance(stored, range):
            return stored if at is None else stored[at - self.start]
        return (
            np.arange(stored.start, stored.stop) if at is None else at + (stored.start - self.start)
        )

    def is_whole(self, columns: Columns) -> bool:
        return len(columns) == self.width and columns[0] == self.start and is_run(columns)


@dataclass(frozen=True)
class Layout:
    """Cells as [outer, token, inner]. Without a token axis, `inner` is None."""

    outer: int
    inner: int | None


class Dataflow:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._starts: list[int] = []
        self._faults: list[str] = []
        self._scalars: dict[float, Cells] = {}
        self.tokens = self.source("tokens", 1, Level.TOKENS)[:, 0]
        self.positions = self.source("position", AXES + 1, Level.POSITION).T

    def source(self, op: str, width: int, level: Level, **settings: Any) -> Cells:
        """[tokens, width], or [width] if it is the same for every token."""
        return self._cells(self._add(op, width, level, [], settings))

    def opaque(self, op: str, width: int, *operands: Cells, **settings: Any) -> Cells:
        """The operands, like the result, have the token as their first axis."""
        columns = [self.row(each) for each in operands]
        return self._cells(self._add(op, width, Level.TOKENS, columns, settings))

    def literal(self, values: NDArray[Any] | float) -> Cells:
        """Equal numbers get equal cells, so that a repeated one is the same for all tokens."""
        distinct, where = np.unique(np.asarray(values, np.float64), return_inverse=True)
        if len(distinct) != 1:
            cells = self.source("literal", len(distinct), Level.WEIGHTS, values=distinct)
            return cells[where].reshape(np.shape(values))
        if (value := float(distinct[0])) not in self._scalars:
            self._scalars[value] = self.source("literal", 1, Level.WEIGHTS, values=distinct)[0]
        return np.broadcast_to(self._scalars[value], np.shape(values))

    def fault(self, reason: str) -> int:
        """A cell for what we cannot follow, which matters only if the logits depend on it."""
        self._faults.append(reason)
        return -len(self._faults)

    def check(self, *operands: Cells) -> None:
        for cells in operands:
            if (least := cells.min()) < 0:
                raise KnownFaultError(self._faults[-least - 1])

    def pointwise(self, op: str, *operands: Cells | float) -> Cells:
        given = [self.literal(each) if isinstance(each, int | float) else each for each in operands]
        cells = np.broadcast_arrays(*given)
        layout, columns = self._aligned(cells)
        order = list(range(len(cells)))
        if op in ("add", "mul"):  # so that patterns need to know only one order
            order.sort(key=lambda index: -self.level(columns[index]))
        columns = [columns[index] for index in order]
        if op in _NEUTRAL and self.scalar(columns[1]) == _NEUTRAL[op]:
            return cells[order[0]]
        if op == "where" and (condition := self.scalar(columns[0])) is not None:
            return cells[1 if condition else 2]
        return self._laid_out(
            self._add(op, len(columns[0]), None, columns, {}), layout, cells[0].shape
        )

    def reduced(self, op: str, cells: Cells, axes: Sequence[int]) -> Cells:
        """The axes stay, with length 1. The node repeats each result over its group."""
        last = range(-len(axes), 0)
        moved = np.moveaxis(cells, axes, last)
        group = math.prod(moved.shape[-len(axes) :])
        layout, columns = self._grouped(group, moved)
        node = self._add(op, len(columns[0]), None, columns, {"group": group})
        firsts = self._laid_out(node, layout, (-1, group))[:, 0]
        firsts = firsts.reshape(*moved.shape[: -len(axes)], *[1] * len(axes))
        return np.moveaxis(firsts, last, axes)

    def top_k(self, op: str, keys: Cells, scores: Cells, k: int) -> Cells:
        """The "choices" along the last axis, or the scores that they "picked"."""
        group = keys.shape[-1]
        layout, columns = self._grouped(group, keys, scores)
        if layout.inner is None:
            raise UntraceableError("sorts its weights")
        node = self._add(op, len(columns[0]) // group * k, None, columns, {"k": k, "group": group})
        fewer = Layout(layout.outer, layout.inner // group * k)
        return self._laid_out(node, fewer, (*keys.shape[:-1], k))

    def revised(self, cells: Cells, node: Node, **settings: Any) -> Cells:
        """The same cells of a copy of their node, with other settings."""
        operands = [node.operand(index) for index in range(len(node.stored))]
        copy = self._add(node.op, node.width, node.level, operands, node.settings | settings)
        return cells + (copy.start - node.start)

    def by_token(self, columns: Columns) -> Cells:
        return columns + _OWN_TOKEN

    def row(self, cells: Cells) -> Columns:
        """One token's columns, of cells that hold each token's in turn."""
        layout, (columns,) = self._aligned([cells])
        if layout.outer != 1 or layout.inner is None:
            raise UntraceableError("applies a layer to something other than each token's row")
        return columns

    def constant(self, cells: Cells) -> Columns:
        layout, (columns,) = self._aligned([cells])
        if layout.inner is not None:
            raise UntraceableError("computes weights from its tokens")
        return columns

    def columns(self, cells: Cells) -> Columns:
        return self._aligned([cells])[1][0]

    def only(self, columns: Columns) -> Node | None:
        """The node that has all of them."""
        node = self.nodes[bisect_right(self._starts, columns.min()) - 1]
        return node if columns.max() < node.start + node.width else None

    def parts(self, columns: Columns) -> list[tuple[Node, NDArray[np.bool_]]]:
        """Each node that has some, and which those are."""
        parts, left = [], np.ones(len(columns), bool)
        while left.any():
            node = self.nodes[bisect_right(self._starts, columns[left.argmax()]) - 1]
            own = (columns >= node.start) & (columns < node.start + node.width)
            parts.append((node, own))
            left &= ~own
        return parts

    def level(self, columns: Columns) -> Level:
        return max(node.level for node, _ in self.parts(columns))

    def have(self, columns: Columns, *ops: str) -> NDArray[np.bool_]:
        """Which of them are results of these operations."""
        own = (each for node, each in self.parts(columns) if node.op in ops)
        return reduce(np.logical_or, own, np.zeros(len(columns), bool))

    def operands(self, columns: Columns, *ops: str) -> list[Columns]:
        """What each column was computed from, if by one of these pointwise operations."""
        parts = self.parts(columns)
        if not parts or any(node.op not in ops for node, _ in parts):
            return []
        found = [np.empty_like(columns) for _ in parts[0][0].stored]
        for node, own in parts:
            for index, each in enumerate(found):
                each[own] = node.operand(index, columns[own])
        return found

    def group_of(self, columns: Columns, op: str) -> Columns | None:
        """[groups, group]: what was reduced, if each result is repeated over a group again."""
        node = self.only(columns)
        if node is None or node.op != op or len(columns) % (group := node.settings["group"]):
            return None
        groups = (columns - node.start).reshape(-1, group) // group
        is_aligned = (groups == groups[:, :1]).all()
        return node.operand(0).reshape(-1, group)[groups[:, 0]] if is_aligned else None

    def numbers(self, columns: Columns) -> NDArray[np.float64] | None:
        node = self.only(columns)
        values = node.settings["values"] if node and node.op == "literal" else None
        return None if node is None or values is None else values[columns - node.start]

    def scalar(self, columns: Columns) -> float | None:
        values = self.numbers(columns[:1]) if (columns == columns[0]).all() else None
        return None if values is None else float(values[0])

    def _add(
        self,
        op: str,
        width: int,
        level: Level | None,
        operands: Sequence[Columns],
        settings: dict[str, Any],
    ) -> Node:
        sources = {node for each in operands for node, _ in self.parts(each)}
        start = self.nodes[-1].start + self.nodes[-1].width if self.nodes else 0
        level = max(each.level for each in sources) if level is None else level
        self.nodes.append(
            Node(op, start, width, level, [*map(_compact, operands)], sources, settings)
        )
        self._starts.append(start)
        return self.nodes[-1]

    def _cells(self, node: Node) -> Cells:
        return node.columns + (_OWN_TOKEN if node.level else _EVERY_TOKEN)

    def _laid_out(self, node: Node, layout: Layout, shape: Sequence[int]) -> Cells:
        if layout.inner is None:
            return (node.columns + _EVERY_TOKEN).reshape(shape)
        return (node.columns.reshape(layout.outer, 1, layout.inner) + _OWN_TOKEN).reshape(shape)

    def _grouped(self, group: int, *cells: Cells) -> tuple[Layout, list[Columns]]:
        layout, columns = self._aligned(cells)
        if layout.inner is not None and layout.inner % group:
            raise UntraceableError("mixes tokens")
        return layout, columns

    def _aligned(self, operands: Sequence[Cells]) -> tuple[Layout, list[Columns]]:
        """Of cells of one shape, in which every token must have the same columns."""
        flat = [each.reshape(-1) for each in operands]
        least = reduce(np.minimum, flat)
        self.check(least)
        if least.min() >= _EVERY_TOKEN:
            return Layout(1, None), [each - _EVERY_TOKEN for each in flat]
        tokens = least >> _SHIFT
        inner = int((tokens == 1).argmax() - (tokens == 0).argmax())
        if inner <= 0 or len(least) % (TOKENS * inner):
            raise UntraceableError("mixes tokens")
        columns = []
        for each in flat:
            by_token = each.reshape(-1, TOKENS, inner)
            first = by_token[:, :1]
            if (by_token != first + (first < 1 << _SHIFT) * _OWN_TOKEN).any() or (
                (first >= 1 << _SHIFT) & (first < _EVERY_TOKEN)
            ).any():
                raise UntraceableError("mixes tokens, or reads a table by their positions")
            columns.append(first.reshape(-1) & ((1 << _SHIFT) - 1))
        return Layout(len(least) // (TOKENS * inner), inner), columns


class KnownFaultError(UntraceableError):
    """An earlier fault, whose message already names its module."""


def is_run(columns: Columns) -> bool:
    return bool(columns[-1] - columns[0] == len(columns) - 1 and (np.diff(columns) == 1).all())


def _compact(columns: Columns) -> range | Columns:
    if is_run(columns):
        return range(columns[0], columns[-1] + 1)
    return np.broadcast_to(columns[0], len(columns)) if (columns == columns[0]).all() else columns
