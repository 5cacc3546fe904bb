"""What an importer gives, and the checked reading that those for Transformers folders share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.checkpoint.tensors import TensorFiles
from anybit.conversion.experts import ExpertLayout
from anybit.conversion.matrices import Matrix
from anybit.errors import CheckpointError
from anybit.formats.codes import unpack_codes
from anybit.formats.state import damaged

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Entry = Mapping[str, Any]  # a `quantization_config`
Item = Matrix | tuple[str, Tensor]


@dataclass(frozen=True)
class Source:
    method: str
    config: dict[str, Any]  # config.json, as the float model would have it
    items: Iterator[Item]  # under Transformers' keys
    share_read: Callable[[], float]
    write_side_files: Callable[[Path], None]
    weights: int  # at least


def unsupported(variant: str, known: str) -> CheckpointError:
    return CheckpointError(
        f"anybit cannot import {variant[:200]}. It reads {known}. "
        "Use such a checkpoint, or quantize the float model."
    )


class Tensors:
    """A folder's tensors. Those that an importer does not take are copied as they are."""

    def __init__(self, files: TensorFiles, config: Mapping[str, Any]) -> None:
        self.files, self.experts = files, ExpertLayout(config)
        self.left = dict.fromkeys(files)

    def stems(self, *suffixes: str) -> list[str]:
        """Of the keys that end in any of these, so that a lost tensor is missed by name."""
        found = (
            key.removesuffix(end) for key in self.left for end in suffixes if key.endswith(end)
        )
        return list(dict.fromkeys(found))

    def shape(self, key: str, dimensions: int) -> tuple[int, ...]:
        if key not in self.files:
            raise damaged(key, "is missing")
        shape = self.files.shape(key)
        if len(shape) != dimensions or not all(shape):
            raise damaged(key, f"has shape {list(shape)}, where {dimensions} sides are needed")
        return shape

    def take(self, key: str, *dtypes: torch.dtype, shape: tuple[int, ...] | None = None) -> Tensor:
        if key not in self.files:
            raise damaged(key, "is missing")
        if shape is not None and (found := self.files.shape(key)) != shape:
            raise damaged(key, f"has shape {list(found)}, not {list(shape)}")
        tensor = self.files[key]
        if dtypes and tensor.dtype not in dtypes:
            raise damaged(key, f"has dtype {tensor.dtype}, not {dtypes[0]}")
        self.drop(key)
        return tensor

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.left.pop(key, None)


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def unpack_stream(words: Tensor, bits: int, count: int) -> Tensor:
    """Each row of any dtype is a little-endian stream of codes. Returns [rows, count] uint8."""
    codes = torch.empty(len(words), count, dtype=torch.uint8)
    step = max(1, 2**20 // count)
    for first in range(0, len(words), step):
        some = words[first : first + step]
        stream = some.flatten().contiguous().view(torch.uint8).view(len(some), -1)
        whole = pad(stream, (0, -stream.shape[1] % bits))
        codes[first : first + step] = unpack_codes(whole, bits)[:, :count]
    return codes


def group_order(key: str, indices: Tensor, groups: int) -> tuple[int, Tensor | None]:
    """From the group of each column: the groups' size, and the order that gathers them, if any."""
    ordered, order = indices.long().sort(stable=True)
    size, columns = max(1, int((ordered == 0).sum())), torch.arange(len(indices))
    if not ordered.equal(columns // size) or ordered[-1] != groups - 1:
        raise damaged(key, f"does not share the columns evenly among {groups} groups")
    return size, None if order.equal(columns) else order


def read_group_size(value: object) -> int | None:
    """-1 stands for a whole row."""
    if type(value) is not int or not (value == -1 or 0 < value < 2**31):
        raise CheckpointError(
            f"The group_size in config.json is {value!r}, not -1 or a positive whole number. "
            "Repair it, or download the model again."
        )
    return None if value == -1 else value


def group_count(cols: int, group_size: int | None) -> int:
    return -(-cols // (group_size or cols))
