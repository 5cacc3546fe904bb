"""Reads safetensors files one tensor at a time."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from anybit.checkpoint.config import read_json
from anybit.errors import CheckpointError, first_line
from anybit.formats.state import SPEC_SUFFIX, damaged, possible_keys

_WORTH_MAPPING = 2**22  # elements; a mapping saves a copy, but parses the header again


class TensorFiles(Mapping[str, Tensor]):
    """Each lookup reads from disk. No file stays mapped, since its pages would stay resident."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files: dict[str, tuple[Path, Any]] = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise _unreadable(path, error) from error
            self._files |= dict.fromkeys(file.keys(), (path, file))

    def __getitem__(self, key: str) -> Tensor:
        path, file = self._files[key]
        try:
            if sys.platform == "linux" and math.prod(self.shape(key)) >= _WORTH_MAPPING:
                file = safe_open(path, framework="pt")  # mapped for as long as the tensor lives
            return file.get_tensor(key)  # type: ignore[no-any-return]
        except (SafetensorError, OSError) as error:
            raise _unreadable(path, error) from error

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def path(self, key: str) -> Path:
        return self._files[key][0]

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._files[key][1].get_slice(key).get_shape())

    def require_float(self, key: str) -> None:
        dtype = self._files[key][1].get_slice(key).get_dtype()
        if not dtype.startswith(("F", "BF")):
            raise damaged(key, f"has dtype {dtype}, where floats are needed")

    def same_weight(self, first: str, second: str) -> bool:
        pairs = zip(possible_keys(first), possible_keys(second), strict=True)
        return all(b in self and self[a].equal(self[b]) for a, b in pairs if a in self)

    def quantized_keys(self, expected: object) -> list[str]:
        """`expected` is the count in config.json: a lost weight must not be filled at random."""
        keys = [
            key.removesuffix(SPEC_SUFFIX) for key in self if key.endswith("weight" + SPEC_SUFFIX)
        ]
        for key in self:
            if key.endswith("weight_scales") and (stem := key.removesuffix("_scales")) not in keys:
                keys.append(stem)  # reading it will name what is missing
        for key in keys:
            if key not in self:
                raise damaged(key, "is missing")
        if expected is not None and len(keys) != expected:
            raise CheckpointError(
                f"config.json counts {expected} quantized_tensors, but the files hold {len(keys)}. "
                "The checkpoint is damaged: copy or quantize it again."
            )
        return keys


def check_shape(key: str, found: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if found != needed:
        raise CheckpointError(
            f"Tensor {key!r} has shape {list(found)}, but config.json describes {list(needed)}. "
            "Use the config that was saved with these weights."
        )


def _unreadable(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated, damaged or missing ({first_line(error)}). Download or copy it again."
    )


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise CheckpointError(
            f"{folder} has no model.safetensors. anybit never unpickles a checkpoint: convert "
            ".bin or .pt weights to safetensors first."
        )
    shards = read_json(index).get("weight_map")
    if (
        not isinstance(shards, dict)
        or not shards
        or not all(isinstance(name, str) and Path(name).name == name for name in shards.values())
    ):
        raise CheckpointError(
            f"{index} must map tensors to files in its own folder. Copy it again."
        )
    return [folder / name for name in sorted(set(shards.values()))]
