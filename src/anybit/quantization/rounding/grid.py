"""All that rounding, error feedback and budgets know of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.formats.spec import Parts

Shape = tuple[int, int]  # rows and columns
MAX_RUN = 128  # columns that are rounded together


@dataclass(frozen=True)
class Run:
    """Columns that are rounded together: a group, or a part of a longer one."""

    group: int
    places: slice  # in the order of rounding


class Grid(ABC):
    """The values that a matrix may be rounded to. Subclasses are frozen dataclasses.

    A fitted matrix is its parts: named tensors with one entry for each row, which only the grid
    and a writer understand.
    """

    @property
    @abstractmethod
    def bits(self) -> float:
        """Of each code."""

    @abstractmethod
    def stored_bytes(self, shape: Shape) -> int | None:
        """None if it cannot hold a matrix of this shape."""

    @abstractmethod
    def group_cols(self, cols: int) -> int:
        """How many neighbouring columns share a scale."""

    @abstractmethod
    def fit(self, weight: Tensor, importance: Tensor | None) -> dict[str, Tensor]:
        """Without error feedback. weight: [rows, cols], finite; importance: [cols]."""

    @abstractmethod
    def fit_scales(self, weights: Tensor, importance: Tensor, order: Tensor) -> "Rounding":
        """Chooses what a whole row shares. weights: [rows, cols], fp32; importance: [cols].

        The columns will be rounded in `order`.
        """

    @abstractmethod
    def decode(self, shape: Shape, parts: Parts) -> Tensor:
        """In fp32, on the parts' device."""

    @property
    def shared_parts(self) -> tuple[str, ...]:
        """The names of those that are the same for all rows."""
        return ()

    def rotated(self, hessian: Tensor) -> Tensor:
        """In the basis that it rounds in, which is also that of `fit_scales`' last arguments."""
        return hessian

    def as_weight(self, shape: Shape, parts: Parts, like: Tensor) -> Tensor:
        """For running the model, on the device of `like`."""
        return self.decode(shape, parts).to(like.device)

    def scale_rows(self, parts: Parts, rows: Tensor, factors: Tensor) -> Parts:
        """By factors near 1, where a row has a scale that is fine enough."""
        return parts


class Rounding(ABC):
    """Some rows of a matrix, while their columns are rounded."""

    values: Tensor  # [rows, cols]; the weights, in the grid's own units and the order of rounding

    @abstractmethod
    def round_columns(
        self, run: Run, aim: Tensor, feedback: Tensor, importance: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Each column in turn aims at its part of `aim` plus `feedback[col, :col]` times the
        errors before it, and its miss counts by its importance.

        Returns the rounded values, and a function that keeps them in the rows of a [rows, 1] mask.
        """

    @abstractmethod
    def parts(self) -> dict[str, Tensor]:
        """Once every run has been kept."""

    def refit_levels(self, errors: Tensor, hessian: Tensor) -> Tensor:
        """Improves what the codes stand for. Returns how much each rounded value moved."""
        return torch.zeros_like(errors)


def put_rows(
    grid: Grid, parts: dict[str, Tensor], count: int, rows: slice | Tensor, found: Parts
) -> None:
    """Copies the parts of some rows into those of all `count`, which start as an empty dict."""
    for name, part in found.items():
        if name in grid.shared_parts:
            parts[name] = part
            continue
        if name not in parts:
            parts[name] = part.new_empty(count, *part.shape[1:])
        parts[name][rows] = part
