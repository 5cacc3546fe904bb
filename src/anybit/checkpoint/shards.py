"""Writes safetensors files a tensor at a time, which the format's own library cannot."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anybit.checkpoint.checksums import CHECKSUM_BYTES, METADATA_KEY, checksum
from anybit.checkpoint.safetensors_file import DTYPES
from anybit.errors import CheckpointError
from anybit.formats.spec import Layout

SHARD_BYTES = 2**30  # where tensors must wait in memory
LARGEST_FILE_BYTES = 50 * 10**9  # as in Transformers; the Hub takes no more

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    return {key: (tuple(each.shape), each.dtype) for key, each in tensors.items()}


def entry_bytes(key: str, shape: Iterable[int], limit: int) -> int:
    """At least what a header takes for one tensor, in a file of up to `limit` bytes."""
    end = 10 ** len(str(limit)) - 1
    entry = {key: {"dtype": "BF16", "shape": list(shape), "data_offsets": [end, end]}}
    return len(json.dumps(entry, separators=(",", ":"))) - 1 + CHECKSUM_BYTES


class FileWriter:
    """One file, whose tensors may arrive in any order. Until `finish`, no reader accepts it."""

    def __init__(self, path: Path, layout: Layout, with_checksums: bool = True) -> None:
        self.path, self._waiting = path, dict(layout)
        self._checksums: list[str] | None = [] if with_checksums else None
        self._entries: dict[str, Any] = {}
        self._items: dict[str, set[int]] = {}  # that have arrived, of each stack
        self.data_bytes = 0
        # The widest come first, so that each is aligned.
        for key in sorted(layout, key=lambda key: (-layout[key][1].itemsize, key)):
            (shape, dtype), start = layout[key], self.data_bytes
            self.data_bytes += _bytes(shape, dtype)
            place = [start, self.data_bytes]
            self._entries[key] = {
                "dtype": _DTYPE_NAMES[dtype],
                "shape": shape,
                "data_offsets": place,
            }
        self._data_start = len(self._header("0" * CHECKSUM_BYTES * len(layout)))
        path.write_bytes(b"")

    def write(self, key: str, tensor: Tensor) -> None:
        if self._waiting.pop(key, None) != (tuple(tensor.shape), tensor.dtype):
            raise CheckpointError(f"{self.path} has no place for {key!r}, or none of its shape.")
        flat = _flat(tensor)
        if self._checksums is not None:
            self._checksums.append(checksum(key, flat))
        self._write_data(key, 0, flat)

    def write_item(self, key: str, index: int, item: Tensor) -> None:
        """`tensor[index]`, of one too large to hold. A checksum would need it whole."""
        assert self._checksums is None
        shape, dtype = self._waiting.get(key, ((0,), None))
        if (shape[1:], dtype) != (tuple(item.shape), item.dtype) or index not in range(shape[0]):
            raise CheckpointError(f"{self.path} has no place for item {index} of {key!r}.")
        self._write_data(key, index * item.nbytes, _flat(item))
        self._items.setdefault(key, set()).add(index)
        if len(self._items[key]) == shape[0]:
            del self._waiting[key]

    def finish(self) -> None:
        for key in self._waiting:
            raise CheckpointError(f"{self.path} never got its tensor {key!r}.")
        self._write_at(0, self._header("".join(self._checksums or ())))

    def _header(self, checksums: str) -> bytes:
        metadata = {"format": "pt"} | ({} if self._checksums is None else {METADATA_KEY: checksums})
        header = {"__metadata__": metadata, **self._entries}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def _write_data(self, key: str, offset: int, flat: Tensor) -> None:
        start = self._data_start + self._entries[key]["data_offsets"][0] + offset
        self._write_at(start, flat.view(torch.uint8).numpy().data)

    def _write_at(self, start: int, data: bytes | memoryview) -> None:
        with self.path.open("rb+") as file:
            file.seek(start)
            file.write(data)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], with_checksums: bool = False) -> None:
    """Holds one at a time, if `tensors` reads them on demand."""
    file = FileWriter(path, layout_of(tensors), with_checksums)
    for key, tensor in tensors.items():
        file.write(key, tensor)
    file.finish()


class StreamWriter:
    """A model's weights, where their layout is known beforehand. Nothing waits in memory."""

    def __init__(self, folder: Path, groups: Sequence[Layout], with_checksums: bool = True) -> None:
        """The tensors of each group go into the same file."""
        layouts: list[Layout] = [{}]
        filled = 0
        for group in groups:
            size = sum(_bytes(*each) for each in group.values())
            if filled and filled + size > LARGEST_FILE_BYTES:
                layouts.append({})
                filled = 0
            layouts[-1] |= group
            filled += size
        self._folder = folder
        self._files = [
            FileWriter(_unnamed(folder, at), each, with_checksums)
            for at, each in enumerate(layouts)
        ]
        self._shard_of = {key: at for at, layout in enumerate(layouts) for key in layout}

    def add(self, tensors: Mapping[str, Tensor], index: int | None = None) -> None:
        """With an `index`, each is that item of the tensor under its key."""
        for key, tensor in tensors.items():
            file = self._files[self._shard_of[key]]
            if index is None:
                file.write(key, tensor)
            else:
                file.write_item(key, index, tensor)

    def finish(self) -> None:
        for file in self._files:
            file.finish()
        size = sum(file.data_bytes for file in self._files)
        _name_shards(self._folder, len(self._files), self._shard_of, size)


class ShardWriter:
    """A model's weights, where their layout is not known. One shard waits in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shard_of: dict[str, int] = {}
        self._waiting: dict[str, Tensor] = {}
        self._shards = self._waiting_bytes = self._written_bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """They go into the same file."""
        size = sum(each.nbytes for each in tensors.values())
        if self._waiting and self._waiting_bytes + size > SHARD_BYTES:
            self._flush()
        for key, tensor in tensors.items():
            if key in self._shard_of:
                raise CheckpointError(f"The model holds {key!r} twice. Download or copy it again.")
            self._shard_of[key], self._waiting[key] = self._shards, tensor.contiguous()
        self._waiting_bytes += size

    def finish(self) -> None:
        self._flush()
        _name_shards(self._folder, self._shards, self._shard_of, self._written_bytes)

    def _flush(self) -> None:
        write_tensors(_unnamed(self._folder, self._shards), self._waiting, with_checksums=True)
        self._shards += 1
        self._written_bytes += self._waiting_bytes
        self._waiting, self._waiting_bytes = {}, 0


def _flat(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element may have any stride, and `view` needs 1.
    return tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])


def _bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return torch.Size(shape).numel() * dtype.itemsize


def _unnamed(folder: Path, index: int) -> Path:
    return folder / f"{index}.shard"


def _name_shards(folder: Path, count: int, shard_of: Mapping[str, int], size: int) -> None:
    """As Transformers does."""
    names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    for index, name in enumerate(names if count > 1 else ["model.safetensors"]):
        _unnamed(folder, index).rename(folder / name)
    if count > 1:
        places = {key: names[index] for key, index in shard_of.items()}
        contents = {"metadata": {"total_size": size}, "weight_map": places}
        write_json(folder / "model.safetensors.index.json", contents)
