"""The operations that keep nothing between steps. Each docstring reads: inputs -> outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from anybit.ir.nodes import Op
from anybit.ir.values import Matrix

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """-> each token's row of the table, or its position's, times `scale`.

    A token that the table does not hold gives zeros.
    """

    table: Matrix
    scale: float
    by_position: bool


@dataclass(frozen=True, eq=False)
class Substitute(Op):
    """x -> x, with the step's own embeddings in the rows of its EMBEDDED tokens. In place."""


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """x -> RMS norm, or layer norm if there is a bias, over each run of len(weight) columns."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True, eq=False)
class Linears(Op):
    """x -> its product with each weight."""

    weights: tuple[Matrix, ...]


@dataclass(frozen=True, eq=False)
class Adapt(Op):
    """x, its products -> each product as its token's adapter changes it. In place."""

    updates: tuple[Any, ...]  # for each product, in the program's layout
    per_output: bool


@dataclass(frozen=True, eq=False)
class Add(Op):
    """a, b -> a + b."""


@dataclass(frozen=True, eq=False)
class Activate(Op):
    """x, and perhaps a gate -> activation(x) * gate."""

    kind: Activation


@dataclass(frozen=True, eq=False)
class SoftCap(Op):
    """x -> cap * tanh(x / cap)."""

    cap: float


@dataclass(frozen=True, eq=False)
class Angles(Op):
    """-> the cosines and then the sines of position * frequencies, times `factor`."""

    frequencies: Tensor
    factor: float


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """x, angles -> x, with the first columns of each head rotated."""

    head_dim: int


@dataclass(frozen=True, eq=False)
class Route(Op):
    """logits -> each token's best experts, and their shares."""

    top_k: int
    renormalize: bool  # the softmax is of the chosen ones alone


class Expert(NamedTuple):
    """A gated MLP."""

    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """x, choices, shares -> the sum of the chosen experts' outputs, times their shares.

    Each matrix's updates are applied, as by `Adapt`.
    """

    experts: tuple[Expert, ...]
    kind: Activation
    first: int | None  # if other processes hold the rest, the number of the first one here


@dataclass(frozen=True, eq=False)
class SelectOutputs(Op):
    """x -> the rows that need logits."""


@dataclass(frozen=True, eq=False)
class Exchange(Op):
    """Any values -> one, which `call(*inputs, output)` fills. A step without rows skips it."""

    call: Callable[..., object]
    width: int
    per_output: bool


Stateless = (
    Embed
    | Substitute
    | Norm
    | Linears
    | Adapt
    | Add
    | Activate
    | SoftCap
    | Angles
    | Rope
    | Route
    | Experts
    | SelectOutputs
    | Exchange
)
