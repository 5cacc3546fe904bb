"""The grids that a budget chooses among."""

from dataclasses import dataclass
from types import MappingProxyType

from anybit.formats import Scheme
from anybit.formats.trellis import DISTORTIONS
from anybit.quantization.plan import grid_for
from anybit.quantization.rounding.grid import Grid


@dataclass(frozen=True)
class Choice:
    """A grid that a budget may choose.

    To save time, its cost may follow from that of the choice that it is `like`: by a fixed
    `ratio`, or else by the ratio of their costs without error feedback.
    """

    grid: Grid
    like: Grid | None = None
    ratio: float | None = None


def _grid(format: str, group_size: int = 32, offsets: bool = False) -> Grid:
    return grid_for(Scheme(format, group_size, offsets))


_TABLES = (
    # Longer groups lose more than they save, and serve only to reach the smallest sizes.
    *(
        Choice(_grid(*each), like=_grid("any2"))
        for each in (("int2", 128), ("any2", 128), ("any2", 64))
    ),
    *(Choice(_grid(name)) for name in ("any2", "any3", "any4", "int4", "int5", "int6")),
    *(Choice(_grid(name, offsets=True)) for name in ("int4", "int5", "int6")),
    Choice(_grid("int8"), like=_grid("int6"), ratio=1 / 15),
)
# Rotated weights are Gaussian, so one width tells the cost of all.
_TRELLISES = tuple(
    Choice(_grid(f"trellis{bits}"), like=_grid("trellis4"), ratio=distortion / DISTORTIONS[4])
    for bits, distortion in DISTORTIONS.items()
)
# Beside those, a table wins only at 8 bits or on an unusual matrix, which a rough cost shows.
_ROUGH_TABLES = tuple(Choice(each.grid, like=_grid("trellis4")) for each in _TABLES)

# By `QuantConfig.family`. A trellis has at most 6 bits.
CHOICES = MappingProxyType(
    {"table": _TABLES, "trellis": _TRELLISES, None: (*_TRELLISES, *_ROUGH_TABLES)}
)
