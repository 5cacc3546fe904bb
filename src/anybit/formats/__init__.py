"""The formats, in two families. Those of a table, and those of a trellis:

    weight[row, col] = scale[row, group] * table[row][code[row, col]] + offset[row, group]
    weight[row] = row_scale[row] * rotate(levels[path(code[row])]) * col_scales

This module names them and needs no torch. docs/format.md is the specification.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from anybit.errors import InputError

FORMAT_VERSION = 2  # the latest. A file states the first that has all of its formats.
BLOCK = 32  # columns are packed in blocks of this many
GROUP_SIZES = (32, 64, 128, None)

# QLoRA's quantiles of the normal distribution (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))

# The positive half of each trellis's levels, fitted to a Gaussian by Lloyd's algorithm. They are
# odd, so that (level - 1) / 2 fits the kernels' 7 or 8 bits and is negated by one XOR.
_TRELLIS_LEVELS = {
    2: (11, 37, 67, 119),
    3: (5, 15, 25, 37, 49, 65, 87, 121),
    4: (3, 7, 11, 15, 19, 25, 29, 35, 41, 47, 55, 63, 73, 85, 101, 127),
    5: (
        *range(1, 58, 4),
        63,
        67,
        73,
        77,
        83,
        89,
        95,
        101,
        109,
        117,
        125,
        135,
        147,
        161,
        177,
        199,
        233,
    ),
    6: (
        *(*range(1, 68, 2), 71, 73, 75, 77, 81, 83, 85, 89, 91, 95, 99, 101, 105, 109, 113),
        *(117, 121, 125, 129, 135, 139, 145, 151, 159, 167, 177, 187, 201, 217, 247),
    ),
}


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    table: Literal["learned", "even", "fixed", "trellis"]
    scale: Literal["int8", "float16", "exponent"] = "int8"
    entries: tuple[float, ...] = ()  # of a fixed table, or the rising levels of a trellis
    codec: str = "anybit.formats.tables"  # the module that stores, decodes and fits it

    @property
    def takes_offsets(self) -> bool:
        return self.table in ("learned", "even")


def _trellis(bits: int, half: tuple[int, ...]) -> Format:
    levels = (*(-each for each in reversed(half)), *half)
    return Format(f"trellis{bits}", bits, "trellis", "float16", levels, "anybit.formats.trellis")


FORMATS = MappingProxyType(
    {
        each.name: each
        for each in (
            *(Format(f"any{bits}", bits, "learned") for bits in (4, 3, 2)),
            *(Format(f"int{bits}", bits, "even") for bits in (2, 3, 4, 5, 6, 8)),
            Format("nf4", 4, "fixed", "float16", _NF4),
            Format("fp4", 4, "fixed", "float16", _E2M1),
            Format("mx4", 4, "fixed", "exponent", _E2M1),
            *(_trellis(*each) for each in _TRELLIS_LEVELS.items()),
        )
    }
)

# Spelt out, since backends that were written for these must not come to claim a later one.
VERSION_1_FORMATS = frozenset(
    {"any2", "any3", "any4", "int2", "int3", "int4", "int5", "int6", "int8", "nf4", "fp4", "mx4"}
)


def version_for(formats: Iterable[str]) -> int:
    """Of a file that holds these formats."""
    return 1 if VERSION_1_FORMATS.issuperset(formats) else 2


def get_format(name: object) -> Format:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise InputError(f"Unknown format {name!r}. The known formats are {', '.join(FORMATS)}.")
    return FORMATS[name.lower()]


@dataclass(frozen=True)
class Scheme:
    """How to quantize a matrix, whatever its shape."""

    format: str
    group_size: int | None
    offsets: bool

    def __post_init__(self) -> None:
        chosen = get_format(self.format)
        object.__setattr__(self, "format", chosen.name)
        if self.group_size not in GROUP_SIZES or isinstance(self.group_size, float):
            raise InputError(
                f"group_size must be 32, 64, 128 or None (a whole row), not {self.group_size!r}."
            )
        if not isinstance(self.offsets, bool):
            raise InputError(f"offsets must be True or False, not {self.offsets!r}.")
        if self.offsets and not chosen.takes_offsets:
            raise InputError(f"{chosen.name} has no offsets. Drop them, or use any4 or int4.")
        if chosen.table == "trellis":  # which has one scale for each row
            object.__setattr__(self, "group_size", None)

    @property
    def label(self) -> str:
        """Such as "any4" or "int3/64+offsets"."""
        is_usual = self.group_size == BLOCK or FORMATS[self.format].table == "trellis"
        group = "" if is_usual else f"/{self.group_size or 'row'}"
        return self.format + group + "+offsets" * self.offsets
