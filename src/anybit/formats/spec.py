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
from anybit.formats.codec import Codec, load_codec

BACKEND_PARTS = ("codes", "scales", "row_scales", "table", "offsets", "row_offsets")
PART_NAMES = (*BACKEND_PARTS, "col_scales", "order", "up", "down")
MAX_SIDE = 2**24
MAX_TRELLIS_COLS = 2**17  # which bounds the dense factor of the rotation
# Leaves room for a product with an activation to stay finite in fp32.
MAX_MAGNITUDE = 2.0**100

Parts = Mapping[str, Tensor]
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each tensor's shape and dtype, by name

_OPTIONS = ("float16_scales", "permuted")


@dataclass(frozen=True)
class Spec(Scheme):
    rows: int
    cols: int
    # Other libraries' checkpoints need these two. No fit of ours chooses them.
    float16_scales: bool = False  # for an `int` format; its offsets are then zero points
    permuted: bool = False  # the columns are stored in the order that the part "order" gives
    rank: int = 0  # of the term `up @ down`, which merging an adapter adds to the matrix

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(type(side) is int and 0 < side <= MAX_SIDE for side in self.shape):
            raise InputError(f"Each side of a matrix must be 1 to {MAX_SIDE:,}, not {self.shape}.")
        if not all(type(getattr(self, name)) is bool for name in _OPTIONS):
            raise InputError(f"{' and '.join(_OPTIONS)} must be true or false.")
        if type(self.rank) is not int or not 0 <= self.rank <= self.cols:
            raise InputError(f"rank must be 0 to {self.cols:,}, not {self.rank!r}.")
        if self.float16_scales and self.kind.table != "even":
            raise InputError(f"float16_scales is for the int formats, not {self.format}.")
        if self.kind.table == "trellis" and self.cols > MAX_TRELLIS_COLS:
            raise InputError(
                f"{self.format} takes at most {MAX_TRELLIS_COLS:,} columns, not {self.cols:,}. "
                "Use any4 or an int format."
            )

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

    @cached_property
    def without_term(self) -> "Spec":
        """The matrix that the codes alone give."""
        return replace(self, rank=0)

    @property
    def label(self) -> str:
        return super().label + (f"+rank{self.rank}" if self.rank else "")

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
    def codec(self) -> Codec:
        return load_codec(self.kind.codec)

    @property
    def parts(self) -> Layout:
        """The shape and dtype of each part that this matrix has."""
        parts = self.codec.layout(self)
        if self.permuted:
            parts["order"] = (self.cols,), torch.int32
        if self.rank:
            parts["up"] = (self.rows, self.rank), torch.bfloat16
            parts["down"] = (self.rank, self.cols), torch.bfloat16
        return parts

    @property
    def stored_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts.values())

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.stored_bytes / (self.rows * self.cols)

    @cached_property
    def json(self) -> str:
        optional = (*_OPTIONS, "rank")
        fields = {key: each for key, each in asdict(self).items() if each or key not in optional}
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
        own = self.codec.shared_parts(self)
        return own + ("order",) * self.permuted + ("down",) * bool(self.rank)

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
    if (ends := spec.codec.value_range(spec, name)) is None:
        return None
    low, high = ends
    least, most = part.aminmax()
    return None if low <= least.item() <= most.item() <= high else f"leaves the range {low}..{high}"
