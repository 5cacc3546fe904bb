"""Running sums for every weight of a model, in memory that does not grow with their number."""

import io
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anybit.quantization.workspace import cache_errors
from anybit.store.root import cache_root

_MOST_IN_MEMORY = 2**24  # bytes


@dataclass(frozen=True, slots=True)
class _Entry:
    dtype: torch.dtype
    inner_shape: torch.Size  # all but the first dimension
    extents: "array[int]"  # a start and a number of bytes, for each piece


class Sums(Mapping[str, Tensor]):
    """Tensors of one dimension or more. Past a few megabytes they move to a nameless file in the
    cache, since the temporary folder is often memory itself. A lookup gives a copy, on the CPU."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._file: Any = io.BytesIO()
        self._size = 0

    def add(self, name: str, amount: Tensor) -> None:
        if name not in self._entries:
            return self.append(name, amount)
        start, _ = self._entries[name].extents
        self._write(start, self[name].add_(amount.cpu()))

    def append(self, name: str, values: Tensor) -> None:
        """Along the first dimension."""
        entry = self._entries.setdefault(name, _Entry(values.dtype, values.shape[1:], array("q")))
        entry.extents.extend((self._size, values.nbytes))
        self._size += values.nbytes
        if self._size > _MOST_IN_MEMORY and isinstance(self._file, io.BytesIO):
            self._move_to_disk()
        self._write(self._size - values.nbytes, values.cpu().contiguous())

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        starts, sizes = entry.extents[::2], entry.extents[1::2]
        flat = torch.empty(sum(sizes) // entry.dtype.itemsize, dtype=entry.dtype, device="cpu")
        rest = _bytes_of(flat)
        for start, size in zip(starts, sizes, strict=True):
            self._file.seek(start)
            self._file.readinto(rest[:size])
            rest = rest[size:]
        return flat.view(-1, *entry.inner_shape)

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _write(self, start: int, values: Tensor) -> None:
        with cache_errors():
            self._file.seek(start)
            self._file.write(_bytes_of(values))
            self._file.flush()

    def _move_to_disk(self) -> None:
        with cache_errors():
            cache_root().mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.write(self._file.getbuffer())
        self._file = file


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).numpy().data.cast("B")
