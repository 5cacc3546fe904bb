"""Finds a model's architecture: one that we wrote, or its trace, which is made once and cached."""

import hashlib
import importlib.metadata
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from anybit.checkpoint.config import read_json
from anybit.checkpoint.staging import staged_file
from anybit.checkpoint.tensors import TensorFiles, has_weights, weight_files
from anybit.errors import CheckpointError, UnsupportedModelError
from anybit.models import Architecture, read_architecture
from anybit.models.traced import Trace
from anybit.store.notes import trace_file


def find_architecture(folder: Path, by_config: bool = False) -> Architecture | Trace:
    """Raises UnsupportedModelError, with the reason, if the model has no graph.

    `by_config` leaves the weights' files out.
    """
    settings = read_json(folder / "config.json")
    with suppress(UnsupportedModelError):  # a variant that ours lacks may still be traced
        return read_architecture(settings)
    keys = (
        None if by_config or not has_weights(folder) else sorted(TensorFiles(weight_files(folder)))
    )
    path = trace_file(_digest(settings, keys), folder if keys else folder / "config.json")
    found = _read(path) or _traced(folder, keys, path)
    if isinstance(found, str):
        raise UnsupportedModelError(found)
    return found


def _may_pass(error: BaseException | None) -> bool:
    """Torch reports a lack of memory as a plain RuntimeError."""
    is_memory = isinstance(error, RuntimeError) and "allocate memory" in str(error)
    return is_memory or isinstance(error, MemoryError | OSError | ImportError)


def _digest(*inputs: Any) -> str:
    """Of all that a trace depends on, the tracer's own code included. It depends on no weight."""
    versions = [torch.__version__, *map(importlib.metadata.version, ("anybit", "transformers"))]
    digest, package = (
        hashlib.sha256(json.dumps([inputs, versions]).encode()),
        Path(__file__).parents[1],
    )
    for path in (
        *sorted(package.glob("integrations/tracing/*.py")),
        *package.glob("models/traced.py"),
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def _read(path: Path) -> Trace | str | None:
    """A trace, or why there is none. A damaged file is made again."""
    try:
        checksum, _, text = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum.decode(errors="replace") != hashlib.sha256(text).hexdigest():
        return None
    stored = json.loads(text)
    return stored if isinstance(stored, str) else Trace(**stored)


def _traced(folder: Path, keys: list[str] | None, path: Path) -> Trace | str:
    from anybit.progress import progress  # slow to import, and a warm start shows none

    with progress("Tracing the model, once", 5) as bar:
        from anybit.integrations.tracing.tracer import trace_model
        from anybit.integrations.transformers.models import load_config

        config = load_config(folder)
        bar.update()
        try:
            found: Trace | str = trace_model(config, keys, bar.update)
        except UnsupportedModelError as error:
            if _may_pass(error.__cause__):
                raise  # and so it is not remembered
            found = str(error)
        bar.leave = False
    text = json.dumps(found if isinstance(found, str) else vars(found)).encode()
    with suppress(CheckpointError, OSError), staged_file(path) as file:  # a cache may be read-only
        file.write_bytes(hashlib.sha256(text).hexdigest().encode() + b"\n" + text)
    return found
