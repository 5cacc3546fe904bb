"""A quantized matrix's description, and the tensors ("parts") that store it."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from anybit.errors import InputError
from anybit.formats import BLOCK, FORMATS, Format, Scheme

PART_NAMES = ("codes", "scales", "row_scales", "table", "offsets", "row_offsets", "order")
MAX_SIDE = 2**24
# Leaves room for a product with an activation to stay finite in fp32.
MAX_MAGNITUDE = 2.0**100

Parts = Mapping[str, Tensor]

_SCALE_DTYPES = {"int8": torch.int8, "float16": torch.float16, "exponent": torch.uint8}
_EXPONENTS = (1, 127 + 100)
_OPTIONS = ("float16_scales", "permuted")


@dataclass(frozen=True)
class Spec(Scheme):
    rows: int
    cols: int
    # Other libraries' checkpoints need these two. No fit of ours chooses them.
    float16_scales: bool = False  # for an `int` format; its offsets are then zero points
    permuted: bool = False  # the columns are stored in the order that the part "order" gives

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(type(side) is int and 0 < side <= MAX_SIDE for side in self.shape):
            raise InputError(f"Each side of a matrix must be 1 to {MAX_SIDE:,}, not {self.shape}.")
        if not all(type(getattr(self, name)) is bool for name in _OPTIONS):
            raise InputError(f"{' and '.join(_OPTIONS)} must be true or false.")
        if self.float16_scales and self.kind.table != "even":
            raise InputError(f"float16_scales is for the int formats, not {self.format}.")

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    @cached_property
    def kind(self) -> Format:
        kind = FORMATS[self.format]
        return replace(kind, scale="float16") if self.float16_scales else kind

    @cached_property
    def unpermuted(self) -> "Spec":
        """The matrix with its columns as they are stored."""
        return replace(self, permuted=False)

    @property
    def blocks(self) -> int:
        return -(-self.cols // BLOCK)

    @property
    def group_cols(self) -> int:
        return self.group_size or self.blocks * BLOCK

    @property
    def groups(self) -> int:
        return -(-self.cols // self.group_cols)

    @property
    def parts(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each part that this matrix has."""
        kind, rows = self.kind, self.rows
        # Codes have three dimensions, so that no loader can take them for the float weight.
        parts: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "codes": ((rows, self.blocks, BLOCK * kind.bits // 8), torch.uint8),
            "scales": ((rows, self.groups), _SCALE_DTYPES[kind.scale]),
        }
        if kind.scale != "exponent":
            parts["row_scales"] = (rows,), torch.float32
        if kind.table == "learned":
            parts["table"] = (rows, 2**kind.bits), torch.int8
        elif kind.table == "fixed":
            parts["table"] = (2**kind.bits,), torch.float32
        if self.offsets:
            parts["offsets"] = parts["scales"]
            parts["row_offsets"] = (rows,), torch.float32
        if self.permuted:
            parts["order"] = (self.cols,), torch.int32
        return parts

    @property
    def stored_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts.values())

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.stored_bytes / (self.rows * self.cols)

    @cached_property
    def json(self) -> str:
        fields = {key: each for key, each in asdict(self).items() if each or key not in _OPTIONS}
        return json.dumps(fields, separators=(",", ":"))

    def empty_parts(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        return {
            name: torch.empty(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in self.parts.items()
        }

    def row_chunks(self, weights: int = 2**22) -> list[slice]:
        """Runs of rows with about that many weights, to bound the memory of float copies."""
        step = max(16, weights // self.cols // 16 * 16)
        return [slice(row, min(row + step, self.rows)) for row in range(0, self.rows, step)]

    @property
    def shared_parts(self) -> tuple[str, ...]:
        """The names of those that all rows share."""
        return ("table",) * (self.kind.table == "fixed") + ("order",) * self.permuted

    def select_rows(self, parts: Parts, rows: slice | Tensor) -> dict[str, Tensor]:
        shared = self.shared_parts
        return {name: part if name in shared else part[rows] for name, part in parts.items()}


@lru_cache(maxsize=4096)
def parse_spec(text: str) -> Spec:
    try:
        return Spec(**json.loads(text))
    except (json.JSONDecodeError, RecursionError, TypeError) as error:
        raise InputError(
            "Expected a JSON object with format, group_size, offsets, rows and cols, "
            f"not {text[:100]!r}."
        ) from error


def value_problem(spec: Spec, name: str, part: Tensor) -> str | None:
    """What is wrong with the values of a part that has the right shape and dtype."""
    if part.is_meta:
        return None
    if part.is_floating_point():
        largest = part.abs().max().item()
        return None if largest <= MAX_MAGNITUDE else f"holds {largest}, which no weight can have"
    if name == "order":
        each_once = torch.arange(spec.cols, dtype=part.dtype, device=part.device)
        return None if part.sort().values.equal(each_once) else "does not list each column once"
    if name == "table":
        low, high = -64, 63
    elif name == "scales" and spec.kind.scale == "exponent":
        low, high = _EXPONENTS
    else:
        return None
    least, most = part.aminmax()
    return None if low <= least.item() <= most.item() <= high else f"leaves the range {low}..{high}"
