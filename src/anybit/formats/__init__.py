"""The equation that every format shares, and how its terms are stored:

    weight[row, col] = scale[row, group] * table[row][code[row, col]] + offset[row, group]

This module names the formats and needs no torch. docs/format.md is the specification.
"""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from anybit.errors import InputError

FORMAT_VERSION = 1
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


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    table: Literal["learned", "even", "fixed"]
    scale: Literal["int8", "float16", "exponent"] = "int8"
    entries: tuple[float, ...] = ()  # of a fixed table
    codec: str = "anybit.formats.tables"  # the module that stores, decodes and fits it


FORMATS = MappingProxyType(
    {
        each.name: each
        for each in (
            *(Format(f"any{bits}", bits, "learned") for bits in (4, 3, 2)),
            *(Format(f"int{bits}", bits, "even") for bits in (2, 3, 4, 5, 6, 8)),
            Format("nf4", 4, "fixed", "float16", _NF4),
            Format("fp4", 4, "fixed", "float16", _E2M1),
            Format("mx4", 4, "fixed", "exponent", _E2M1),
        )
    }
)

# Spelt out, since backends that were written for these must not come to claim a later one.
VERSION_1_FORMATS = frozenset(
    {"any2", "any3", "any4", "int2", "int3", "int4", "int5", "int6", "int8", "nf4", "fp4", "mx4"}
)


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
        if self.offsets and chosen.table == "fixed":
            raise InputError(f"{chosen.name} has no offsets. Drop them, or use any4 or int4.")

    @property
    def label(self) -> str:
        """Such as "any4" or "int3/64+offsets"."""
        group = "" if self.group_size == BLOCK else f"/{self.group_size or 'row'}"
        return self.format + group + "+offsets" * self.offsets
