"""Keeps each finished step of a long run on disk, so that an interrupted run can go on."""

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from anybit.checkpoint.tensors import TensorFiles
from anybit.errors import CheckpointError, first_line
from anybit.store.locate import cache_root

Tensors = dict[str, Tensor]


class Fingerprint:
    """Of everything that a run's result depends on."""

    def __init__(self, *values: object) -> None:
        self._hash = hashlib.sha256()
        self.add(values)

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self.add(f"{value.dtype} {list(value.shape)}")
            flat = value.detach().cpu().reshape(-1).contiguous()
            self._hash.update(flat.view(torch.uint8).numpy().data if len(flat) else b"")
        elif isinstance(value, np.ndarray):
            self.add([value.dtype, value.shape, hashlib.sha256(value.tobytes()).hexdigest()])
        elif isinstance(value, Mapping):
            self.add(list(value.items()))
        elif isinstance(value, list | tuple):
            self.add(len(value))
            for each in value:
                self.add(each)
        else:
            self._hash.update(ascii(value).encode() + b"\0")

    def __str__(self) -> str:
        return self._hash.hexdigest()[:24]


class Workspace:
    """A folder in the cache. It is removed when the `with` block ends without an error."""

    def __init__(self) -> None:
        self.folder = Path()
        self._locks: dict[Path, FileLock] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        for folder, lock in self._locks.items():
            if failure is None:
                shutil.rmtree(folder, ignore_errors=True)
            lock.release()
        self._locks = {}

    def open(self, fingerprint: Fingerprint) -> None:
        folder = self.folder = cache_root() / "unfinished" / str(fingerprint)
        if folder in self._locks:
            return
        lock = FileLock(folder.with_suffix(".lock"))
        with self._explained():
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                print(f"Waiting for another run, which is using {folder}", file=sys.stderr)
                lock.acquire()
            self._locks[folder] = lock
            if folder.is_dir() and any(folder.iterdir()):
                print(f"Resuming from {folder}", file=sys.stderr)
            folder.mkdir(exist_ok=True)

    def path(self, step: str) -> Path:
        return self.folder / f"{step}.safetensors"

    def has(self, step: str) -> bool:
        try:
            with safe_open(self.path(step), "pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def load(self, step: str) -> Tensors | None:
        """None if the step is still to do, or its file was damaged."""
        try:
            return dict(TensorFiles([self.path(step)]))
        except CheckpointError:
            return None

    def require(self, step: str) -> Tensors:
        if (tensors := self.load(step)) is None:
            raise CheckpointError(f"{self.path(step)} was removed during the run. Run it again.")
        return tensors

    def store(self, step: str, tensors: Mapping[str, Tensor]) -> None:
        plain = {
            name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()
        }
        self._write(self.path(step), lambda partial: save_file(plain, partial))

    def store_text(self, name: str, text: str) -> None:
        self._write(self.folder / name, lambda partial: partial.write_text(text, "utf-8"))

    def _write(self, target: Path, write: Callable[[Path], object]) -> None:
        partial = self.folder / "partial"
        with self._explained():
            write(partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(target)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"Cannot keep the run's progress in {self.folder}: {first_line(error)}. Free some "
                "space there, or set ANYBIT_CACHE to another folder."
            ) from error
