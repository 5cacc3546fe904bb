"""Expressions over a token's columns, so that a model's odd arithmetic needs no kernel of its own.

A formula is its last term. All terms are equally wide, and one that is used twice is computed once:

    x, gate = Input(0), Input(1)
    x * (Reduce("sum", x * x, 128) / 128 + 1e-6).apply("rsqrt") * gate.apply("silu")
"""

from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Unary = Literal[
    Activation, "neg", "abs", "floor", "sqrt", "rsqrt", "exp", "log", "tanh", "sigmoid", "softplus"
]
Binary = Literal["add", "sub", "mul", "div", "min", "max", "gt", "eq"]  # the last two give 1 or 0
Function = Literal[Unary, Binary, "where"]  # where(c, a, b) is b where c is 0, and else a

_OPERANDS = dict.fromkeys(get_args(Unary), 1) | dict.fromkeys(get_args(Binary), 2) | {"where": 3}


class Formula:
    def apply(self, function: Function, *others: "Formula | float") -> "Formula":
        """function(self, *others)"""
        rest = (each if isinstance(each, Formula) else Constant(each) for each in others)
        return Apply(function, (self, *rest))

    def __add__(self, other: "Formula | float") -> "Formula":
        return self.apply("add", other)

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self.apply("sub", other)

    def __mul__(self, other: "Formula | float") -> "Formula":
        return self.apply("mul", other)

    def __truediv__(self, other: "Formula | float") -> "Formula":
        return self.apply("div", other)


@dataclass(frozen=True, eq=False)
class Input(Formula):
    """One of the operation's inputs, or the given columns of it, in any order and with repeats."""

    index: int
    columns: Tensor | None = None  # int64


@dataclass(frozen=True, eq=False)
class Constant(Formula):
    value: float | Tensor  # for all columns, or an fp32 for each


@dataclass(frozen=True, eq=False)
class Position(Formula):
    """The token's."""


@dataclass(frozen=True, eq=False)
class Apply(Formula):
    function: Function
    operands: tuple[Formula, ...]


@dataclass(frozen=True, eq=False)
class Reduce(Formula):
    """In each run of `group` columns, every column gets the run's sum or its largest."""

    function: Literal["sum", "max"]
    operand: Formula
    group: int


def operands_of(term: Formula) -> tuple[Formula, ...]:
    if isinstance(term, Apply):
        return term.operands
    return (term.operand,) if isinstance(term, Reduce) else ()


def numbered(formula: Formula) -> dict[Formula, int]:
    """Its terms, each after its operands."""
    numbers: dict[Formula, int] = {}

    def visit(term: Formula) -> None:
        if term not in numbers:
            for operand in operands_of(term):
                visit(operand)
            numbers[term] = len(numbers)

    visit(formula)
    return numbers


def width_of(formula: Formula, inputs: list[int], asked: int | None = None) -> int | None:
    """Over inputs of these widths. None if its terms do not fit them, or each other."""
    widths, groups = set() if asked is None else {asked}, set()
    for term in numbered(formula):
        match term:
            case Input(index=index) if not 0 <= index < len(inputs):
                return None
            case Input(index=index, columns=None):
                widths.add(inputs[index])
            case Input(index=index, columns=Tensor() as columns):
                if columns.dim() != 1 or ((columns < 0) | (columns >= inputs[index])).any():
                    return None
                widths.add(len(columns))
            case Constant(value=Tensor() as values):
                widths.add(len(values) if values.dim() == 1 else 0)
            case Apply() if len(term.operands) != _OPERANDS.get(term.function):
                return None
            case Reduce():
                groups.add(term.group)
    width = widths.pop() if len(widths) == 1 else 0
    return width if width > 0 and all(each > 0 and width % each == 0 for each in groups) else None


def softmax(x: Formula, group: int) -> Formula:
    weights = (x - Reduce("max", x, group)).apply("exp")
    return weights / Reduce("sum", weights, group)
