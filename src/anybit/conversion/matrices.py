"""A quantized matrix on its way between checkpoints, and how it comes to fit our equation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.backends.dispatch import dispatch_for
from anybit.formats import BLOCK, FORMATS, GROUP_SIZES
from anybit.formats.codes import pack_codes
from anybit.formats.spec import MAX_MAGNITUDE, MAX_SIDE, Parts, Spec
from anybit.formats.state import damaged
from anybit.tensor.fit import fit, float16_terms

# By the bits of a source that does not fit. Two bits more add about a quarter of its own error.
_WIDER_FORMATS = {1: "any4", 2: "any4", 3: "int5", 4: "int6"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Matrix(ABC):
    key: str  # of the float weight
    label: str  # what its library calls the format

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """Outputs by inputs."""

    @abstractmethod
    def values(self, rows: slice) -> Tensor:
        """In fp32, as its own library gives them."""

    @abstractmethod
    def store(self) -> "Stored | None":
        """In a format of ours, or None if it should be left in float."""

    def row_chunks(self) -> list[slice]:
        return Spec("int8", None, False, *self.shape).row_chunks(2**20)

    def distance(self, others: Callable[[slice], Tensor]) -> float:
        """The norm of their difference from these values, over the norm of these."""
        miss = size = 0.0
        for rows in self.row_chunks():
            own = self.values(rows)
            miss += float(torch.linalg.vector_norm(others(rows) - own, dtype=torch.float64)) ** 2
            size += float(torch.linalg.vector_norm(own, dtype=torch.float64)) ** 2
        return math.sqrt(miss / (size or 1))

    def _check_shape(self) -> None:
        if not all(0 < side <= MAX_SIDE for side in self.shape):
            raise damaged(self.key, f"has shape {list(self.shape)}")

    def _checked(self, values: Tensor) -> Tensor:
        if not values.abs().max() <= MAX_MAGNITUDE / 4:
            raise damaged(self.key, "holds NaN, infinite or absurdly large values")
        return values

    def _refit(self, bits: int) -> "Stored":
        spec = Spec(_WIDER_FORMATS.get(bits, "int8"), BLOCK, False, *self.shape)
        parts = spec.empty_parts()
        for some in self.row_chunks():
            values = self._checked(self.values(some))
            for name, part in fit(replace(spec, rows=len(values)), values, None).items():
                parts[name][some] = part
        stored = Stored(key=self.key, label=self.label, spec=spec, parts=parts, codes_kept=False)
        return replace(stored, error=self.distance(stored.values))


@dataclass(frozen=True, eq=False, kw_only=True)
class Stored(Matrix):
    """In a format of ours. `error` is its distance from the matrix that it was made of."""

    spec: Spec
    parts: Parts
    codes_kept: bool = True
    error: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.spec.shape

    def values(self, rows: slice) -> Tensor:
        backend, parts = dispatch_for("cpu"), self.spec.select_rows(self.parts, rows)
        spec = replace(self.spec, rows=len(parts["codes"]))
        return backend.dequantize(spec, backend.pack(spec, parts), torch.arange(spec.rows))

    def store(self) -> "Stored":
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class Foreign(Matrix):
    """Of a kind that our equation cannot hold, so only its values are known."""

    size: tuple[int, int]
    bits: int
    read: Callable[[slice], Tensor]

    def __post_init__(self) -> None:
        self._check_shape()

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def values(self, rows: slice) -> Tensor:
        return self.read(rows)

    def store(self) -> Stored:
        return self._refit(self.bits)


@dataclass(frozen=True, eq=False, kw_only=True)
class Coded(Matrix):
    """Our equation with its terms in fp32, and groups of any width."""

    format: str  # whose codes these are
    codes: Tensor  # [rows, cols] uint8
    scales: Tensor  # [rows, groups]
    group_size: int | None
    offsets: Tensor | None = None  # [rows, groups]
    table: Tensor | None = None  # in place of the format's own
    order: Tensor | None = None  # [cols]: where each column of `codes` belongs
    may_refit: bool = True  # if its groups do not fit, rather than be left in float

    def __post_init__(self) -> None:
        self._check_shape()
        for terms in (self.scales, self.offsets):
            if terms is not None:
                self._checked(terms)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1]

    def values(self, rows: slice) -> Tensor:
        codes, cols = self.codes[rows], self.shape[1]
        groups = torch.arange(cols) // (self.group_size or cols)
        values = self._entries()[codes.int()].mul_(self.scales[rows][:, groups])
        if self.offsets is not None:
            values += self.offsets[rows][:, groups]
        return values if self.order is None else values[:, self.order.argsort()]

    def store(self) -> Stored | None:
        kind, width, (rows, cols) = FORMATS[self.format], self.group_size, self.shape
        if width is None or (width not in GROUP_SIZES and width >= cols):
            group_size, repeats = None, 1
        elif width % BLOCK == 0:
            group_size = math.gcd(width, 128)
            repeats = width // group_size
        else:
            return self._refit(kind.bits) if self.may_refit else None
        spec = Spec(
            *(self.format, group_size, self.offsets is not None, rows, cols),
            float16_scales=kind.table == "even",
            permuted=self.order is not None,
        )
        groups = torch.arange(spec.groups) // repeats
        terms = [each[:, groups] for each in (self.scales, self.offsets) if each is not None]
        parts, is_exact = _exponents(*terms) if kind.scale == "exponent" else _halves(*terms)
        parts["codes"] = torch.empty(spec.parts["codes"][0], dtype=torch.uint8)
        for some in self.row_chunks():
            parts["codes"][some] = pack_codes(pad(self.codes[some], (0, -cols % BLOCK)), kind.bits)
        if kind.table == "fixed":
            parts["table"] = self._entries().clone()
        if self.order is not None:
            parts["order"] = self.order.int()
        stored = Stored(key=self.key, label=self.label, spec=spec, parts=parts)
        return stored if is_exact else replace(stored, error=self.distance(stored.values))

    def _entries(self) -> Tensor:
        kind = FORMATS[self.format]
        if kind.table == "even":
            half = 1 << kind.bits - 1
            return torch.arange(-half, half, dtype=torch.float32)
        return torch.tensor(kind.entries, dtype=torch.float32) if self.table is None else self.table


def zero_point_offsets(scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """The offsets of `scale * (code - zero)`, since our even tables centre their codes."""
    return scales * ((1 << bits - 1) - zeros.float())


def powers_of_two(exponents: Tensor) -> Tensor:
    """Of bytes with a bias of 127."""
    return torch.exp2(exponents.double() - 127).float()


def _exponents(scales: Tensor) -> tuple[dict[str, Tensor], bool]:
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    return {"scales": exponents.clamp(min=1)}, bool(exponents.all())


def _halves(scales: Tensor, offsets: Tensor | None = None) -> tuple[dict[str, Tensor], bool]:
    parts = float16_terms(scales, offsets)
    halves, units = parts["scales"].float(), parts["row_scales"][:, None]
    is_exact = scales.equal(halves * units)
    return parts, is_exact and (offsets is None or offsets.equal(parts["offsets"] * halves * units))
