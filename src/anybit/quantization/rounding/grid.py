"""All that rounding, error feedback and budgets know of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from anybit.formats.spec import Parts

Shape = tuple[int, int]  # rows and columns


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
    def fit(self, weight: Tensor, importance: Tensor | None) -> dict[str, Tensor]:
        """Without error feedback. weight: [rows, cols], finite; importance: [cols]."""

    @abstractmethod
    def objective(self, weight: Tensor, hessian: Tensor, tokens: int = 0) -> "Objective":
        """hessian: [cols, cols], finite, with a positive trace, from that many tokens if known."""

    @abstractmethod
    def decode(self, shape: Shape, parts: Parts) -> Tensor:
        """In fp32, on the parts' device."""

    @property
    def shared_parts(self) -> tuple[str, ...]:
        """The names of those that are the same for all rows."""
        return ()

    def as_weight(self, shape: Shape, parts: Parts, like: Tensor) -> Tensor:
        """For running the model, on the device of `like`."""
        return self.decode(shape, parts).to(like.device)

    def scale_rows(self, parts: Parts, rows: Tensor, factors: Tensor) -> Parts:
        """By factors near 1, where a row has a scale that is fine enough."""
        return parts


class Objective(ABC):
    """A Hessian made ready to round one matrix's rows on a grid, with error feedback."""

    doubt: float  # how much the diagonal alone counts, beside the whole

    @abstractmethod
    def round_rows(self, weights: Tensor, refit: bool) -> dict[str, Tensor]:
        """weights: [any rows, cols], fp32. With `refit`, it may take longer to come closer."""

    def on(self, grid: Grid) -> "Objective | None":
        """The same for another grid, if that needs no new factorization."""
        return None


def round_matrix(
    grid: Grid,
    weight: Tensor,
    objective: Objective,
    refit: bool = True,
    on_weights: Callable[[int], object] = lambda count: None,
) -> dict[str, Tensor]:
    """weight: [rows, cols], already checked. Returns its parts."""
    parts: dict[str, Tensor] = {}
    step = max(16, (2**22 if weight.is_cpu else 2**26) // weight.shape[1] // 16 * 16)
    for some in (slice(row, row + step) for row in range(0, len(weight), step)):
        values = weight.detach()[some].float().contiguous()
        put_rows(grid, parts, len(weight), some, objective.round_rows(values, refit))
        on_weights(values.numel())
    return parts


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
