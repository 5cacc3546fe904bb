"""A GGUF file's metadata and its list of tensors.

The `gguf` package's reader takes seconds for a vocabulary, and follows a damaged count for ever.
"""

import math
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from anybit.conversion.source import unsupported
from anybit.errors import CheckpointError, first_line
from anybit.formats.spec import MAX_SIDE
from anybit.store.hub import split_names

_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_MAX_HEADER_BYTES = 2**27
_MAX_ITEMS = 2**22

Value = TypeVar("Value")


@dataclass(frozen=True)
class Place:
    """Of a tensor."""

    path: Path
    start: int
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order

    @property
    def row_bytes(self) -> int:
        block, size = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // block * size

    @property
    def bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def split(self, sizes: list[int]) -> list["Place"]:
        """Along its first side."""
        parts, start = [], self.start
        for size in sizes:
            parts.append(replace(self, start=start, shape=(size, *self.shape[1:])))
            start += parts[-1].bytes
        return parts

    def read(self) -> Tensor:
        """[rows, row_bytes] uint8, where a vector is one row."""
        try:
            data = np.fromfile(self.path, np.uint8, self.bytes, offset=self.start)
            return torch.from_numpy(data.reshape(math.prod(self.shape[:-1]), self.row_bytes))
        except (OSError, ValueError) as error:
            raise _damaged(self.path, first_line(error)) from error


class Header:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.values, self.tensors = _read(path)
        if (count := self.get("split.count", int, 1)) > 1:
            self._join(count)

    @property
    def architecture(self) -> str:
        """With which the keys of the model's settings start."""
        return self.get("general.architecture", str)

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        value = self.values.get(key, default)
        if value is None:
            raise self.damaged(f"it lacks {key}")
        if type(value) is not kind:
            raise self.damaged(f"{key} is not of type {kind.__name__}")
        return value

    def count(self, key: str, default: int | None = None, most: int = MAX_SIDE) -> int:
        if isinstance(self.values.get(key), list):
            raise unsupported(f"a GGUF model whose {key} varies by layer", "those with one value")
        if not 0 < (value := self.get(key, int, default)) <= most:
            raise self.damaged(f"{key} is {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(key, float, default)) < math.inf:
            raise self.damaged(f"{key} is {value}")
        return float(str(np.float32(value)))  # 1e-05 as it was written, not 9.99999974e-06

    def items(self, key: str, kind: type[Value], default: list[Value] | None = None) -> list[Value]:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise self.damaged(f"{key} is not a list of {kind.__name__}")
        return values

    def for_each_layer(self, key: str, kind: type[Value], layers: int) -> list[Value]:
        if len(values := self.items(key, kind)) < layers:
            raise self.damaged(f"{key} does not have a value for each layer")
        return values[:layers]

    def typed_values(self) -> dict[str, tuple[Any, int]]:
        """For a copy: each with its type, and with text that is not UTF-8 escaped."""
        with self.path.open("rb") as file:
            reader = _Reader(file, _MAX_HEADER_BYTES, "surrogateescape")
            *_, count = reader.numbers("Q", 3)
            return {reader.string(): reader.value() for _ in range(count)}

    def damaged(self, problem: str) -> CheckpointError:
        return _damaged(self.path, problem)

    def _join(self, count: int) -> None:
        first, *others = split_names(self.path.name)
        if first != self.path.name or len(others) != count - 1:
            raise CheckpointError(
                f"{self.path} is one of a model's {count} files. Keep them together, and name "
                f"the first, which ends in -00001-of-{count:05}.gguf."
            )
        for name in others:
            self.tensors |= _read(self.path.with_name(name))[1]


def _damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated, damaged or missing ({problem[:200]}). Download or copy it again."
    )


class _Reader:
    """No length is believed until the file is known to hold that much."""

    def __init__(self, file: BinaryIO, size: int, errors: str = "replace") -> None:
        self._file, self._end, self._errors = file, min(size, _MAX_HEADER_BYTES), errors
        self.position = 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._end:
            raise ValueError("its header runs past the end")
        return self._file.read(size)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def count(self, code: str = "Q", most: int = _MAX_ITEMS) -> int:
        if (count := int(self.numbers(code)[0])) > most:
            raise ValueError(f"its header counts {count:,} of something")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors=self._errors)

    def value(self) -> tuple[Any, int]:
        """With the number of its type, which for a list is that of its items."""
        [kind] = self.numbers("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0], kind
        [kind] = self.numbers("I")
        return self._values(kind, self.count()), kind

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, its shape, the number of its type, and its offset."""
        name, sides = self.string(), self.numbers("Q", self.count("I", 4))
        return name, sides[::-1], self.numbers("I")[0], self.numbers("Q")[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"its header has a value of type {kind}")
        return list(self.numbers(_SCALARS[kind], count))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Place]]:
    try:
        with path.open("rb") as file:
            return _parse(path, file, os.fstat(file.fileno()).st_size)
    except CheckpointError:
        raise
    except (OSError, ValueError, struct.error) as error:
        raise _damaged(path, first_line(error)) from error


def _parse(path: Path, file: BinaryIO, size: int) -> tuple[dict[str, Any], dict[str, Place]]:
    reader = _Reader(file, size)
    if reader.take(4) != b"GGUF":
        raise ValueError("it does not begin with GGUF")
    if (version := reader.numbers("I")[0]) not in (2, 3):
        variant = f"GGUF version {version}" if version & 0xFFFF else "big-endian GGUF"
        raise unsupported(variant, "versions 2 and 3, little-endian")
    tensor_count, value_count = reader.count(most=2**20), reader.count(most=2**16)
    values = {reader.string(): reader.value()[0] for _ in range(value_count)}
    listed = [reader.tensor() for _ in range(tensor_count)]
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise ValueError(f"its alignment is {alignment!r}")
    end = data = reader.position + -reader.position % alignment
    tensors = {}
    for name, shape, number, offset in sorted(listed, key=lambda each: each[-1]):
        if number not in GGML_QUANT_SIZES:
            raise unsupported(f"GGUF's type number {number}, in {name}", "those that `gguf` knows")
        place = Place(path, data + offset, GGMLQuantizationType(number), shape)
        if not shape or not all(shape) or shape[-1] % GGML_QUANT_SIZES[place.kind][0]:
            raise ValueError(f"{name} has shape {list(shape)}")
        if name in tensors or place.start < end:
            raise ValueError(f"{name} overlaps another tensor")
        tensors[name], end = place, place.start + place.bytes
        if end > size:
            raise ValueError(f"{name} runs past the end")
    return values, tensors
