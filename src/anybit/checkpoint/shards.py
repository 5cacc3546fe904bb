"""Writes safetensors files while holding only one of them in memory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from anybit.errors import CheckpointError

SHARD_BYTES = 2**30


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


class ShardWriter:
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
        """Names the files as Transformers does, now that their number is known."""
        self._flush()
        count = self._shards
        names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
        for index, name in enumerate(names if count > 1 else ["model.safetensors"]):
            (self._folder / f"{index}.shard").rename(self._folder / name)
        if count > 1:
            places = {key: names[index] for key, index in self._shard_of.items()}
            contents = {"metadata": {"total_size": self._written_bytes}, "weight_map": places}
            write_json(self._folder / "model.safetensors.index.json", contents)

    def _flush(self) -> None:
        save_file(self._waiting, self._folder / f"{self._shards}.shard", {"format": "pt"})
        self._shards += 1
        self._written_bytes += self._waiting_bytes
        self._waiting, self._waiting_bytes = {}, 0
