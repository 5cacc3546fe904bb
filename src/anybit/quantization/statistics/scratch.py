"""What waits on disk, so that a run's memory does not grow with the model's depth."""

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
_WORTH_OFFLOADING = 2**16  # bytes


class _ScratchFile:
    """In memory while it is small, and then a nameless file in the cache. The temporary folder
    would not do, since it is often memory itself. Tensors are flat, and on the CPU."""

    def __init__(self) -> None:
        self._file: Any = io.BytesIO()
        self.end = 0

    def append(self, values: Tensor) -> int:
        """Returns where they start."""
        start, self.end = self.end, self.end + values.nbytes
        if self.end > _MOST_IN_MEMORY and isinstance(self._file, io.BytesIO):
            self._move_to_disk()
        self.write(start, values)
        return start

    def write(self, start: int, values: Tensor) -> None:
        with cache_errors():
            self._file.seek(start)
            self._file.write(_bytes_of(values))
            self._file.flush()

    def read(self, start: int, into: Tensor) -> None:
        with cache_errors():
            self._file.seek(start)
            self._file.readinto(_bytes_of(into))

    def _move_to_disk(self) -> None:
        with cache_errors():
            cache_root().mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.write(self._file.getbuffer())
        self._file = file


def _bytes_of(flat: Tensor) -> memoryview:
    return flat.detach().as_strided([len(flat)], [1]).view(torch.uint8).numpy().data


@dataclass(frozen=True, slots=True)
class _Entry:
    dtype: torch.dtype
    inner_shape: torch.Size  # all but the first dimension
    extents: "array[int]"  # a start and a number of elements, for each piece


class Sums(Mapping[str, Tensor]):
    """Named tensors of one dimension or more. A lookup gives a copy, on the CPU."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._file = _ScratchFile()

    def add(self, name: str, amount: Tensor) -> None:
        if name not in self._entries:
            return self.append(name, amount)
        start, _ = self._entries[name].extents
        self._file.write(start, self[name].add_(amount.cpu()).view(-1))

    def append(self, name: str, values: Tensor) -> None:
        """Along the first dimension."""
        entry = self._entries.setdefault(name, _Entry(values.dtype, values.shape[1:], array("q")))
        start = self._file.append(values.cpu().contiguous().view(-1))
        entry.extents.extend((start, values.numel()))

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        starts, sizes = entry.extents[::2], list(entry.extents[1::2])
        flat = torch.empty(sum(sizes), dtype=entry.dtype, device="cpu")
        for start, piece in zip(starts, flat.split(sizes), strict=True):
            self._file.read(start, piece)
        return flat.view(-1, *entry.inner_shape)

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class OffloadedActivations(torch.autograd.graph.saved_tensors_hooks):
    """Within it, what autograd keeps for the way back waits on disk. That is several times quicker
    than computing it again. Entering it anew overwrites the last pass's."""

    def __init__(self) -> None:
        self._file = file = _ScratchFile()

        def pack(tensor: Tensor) -> Any:
            if not tensor.is_cpu or type(tensor) is not Tensor or tensor.nbytes < _WORTH_OFFLOADING:
                return tensor.detach()
            shape, strides = tensor.shape, tensor.stride()
            span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            start = file.append(tensor.detach().as_strided([span], [1]))
            return start, span, tensor.dtype, shape, strides

        def unpack(packed: Any) -> Tensor:
            if isinstance(packed, Tensor):
                return packed
            start, span, dtype, shape, strides = packed
            file.read(start, flat := torch.empty(span, dtype=dtype, device="cpu"))
            return flat.as_strided(shape, strides)

        super().__init__(pack, unpack)

    def __enter__(self) -> None:
        self._file.end = 0
        super().__enter__()
