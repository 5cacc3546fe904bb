"""Keeps each finished step of a long run on disk, so that an interrupted run can go on."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from anybit.checkpoint.shards import write_tensors
from anybit.checkpoint.staging import staged_file
from anybit.checkpoint.tensors import TensorFiles
from anybit.errors import CheckpointError, first_line
from anybit.store.cache import locked, unfinished_folder
from anybit.store.root import cache_root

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
        self._opened: set[Path] = set()
        self._locks = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        with self._locks:
            for folder in self._opened if failure is None else ():
                shutil.rmtree(folder, ignore_errors=True)
            self._opened.clear()

    def open(self, fingerprint: Fingerprint) -> None:
        """Waits for any other run that is using it."""
        folder = self.folder = unfinished_folder(str(fingerprint))
        if folder in self._opened:
            return
        self._locks.enter_context(locked(folder))
        self._opened.add(folder)
        with cache_errors():
            if folder.is_dir() and any(folder.iterdir()):
                print(f"Resuming from {folder}", file=sys.stderr)
            folder.mkdir(exist_ok=True)

    def path(self, step: str) -> Path:
        return self.folder / f"{step}.safetensors"

    def has(self, step: str) -> bool:
        """False if the step is still to do, or its file was damaged."""
        return self._find(step) is not None

    def load(self, step: str) -> Tensors | None:
        return None if (found := self._find(step)) is None else dict(found)

    def read(self, step: str) -> Mapping[str, Tensor]:
        """Of a step that is done. Each tensor is read when it is looked up."""
        if (found := self._find(step)) is None:
            raise CheckpointError(f"{self.path(step)} was removed during the run. Run it again.")
        return found

    def store(self, step: str, tensors: Mapping[str, Tensor]) -> None:
        with cache_errors(), staged_file(self.path(step)) as partial:
            write_tensors(partial, tensors)

    def stored_bytes(self) -> int:
        return _bytes_in(self.folder)

    def _find(self, step: str) -> TensorFiles | None:
        try:
            return TensorFiles([self.path(step)])
        except CheckpointError as error:
            if is_system_failure(error):
                raise
            return None


def unfinished_bytes() -> int:
    """Of all workspaces."""
    return _bytes_in(unfinished_folder("any").parent)


def is_system_failure(error: BaseException) -> bool:
    """As for lack of descriptors or memory, which says nothing of a file's content."""
    cause = error.__cause__
    return bool(getattr(cause, "errno", None)) and not isinstance(cause, FileNotFoundError)


@contextmanager
def cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        raise CheckpointError(
            f"Cannot keep the run's progress in {cache_root()}: {first_line(cause)}. Free some "
            "space there, or set ANYBIT_CACHE to another folder."
        ) from cause


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # another run has just removed it
                total += os.path.getsize(os.path.join(parent, name))
    return total
