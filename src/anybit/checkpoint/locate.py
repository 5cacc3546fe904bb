"""From what a user calls a model to a folder on disk."""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anybit.errors import CheckpointError, first_line
from anybit.formats import FORMAT_VERSION

# What a model needs besides its weights. No pickles and no code.
_SIDE_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "LICENSE*")

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")


def model_folder(model: str) -> Path:
    """A local folder as it is; a Hub name is downloaded."""
    folder = Path(os.path.expanduser(model))
    if not model or not os.path.isdir(folder):
        if os.path.exists(folder) or not _HUB_NAME.fullmatch(model):
            raise CheckpointError(
                f"{model[:200]!r} is neither a model's folder nor a Hub name like owner/model."
            )
        folder = _download(model)
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{model} has no config.json, so it is not a Transformers model.")
    return folder


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        wanted = [*_SIDE_FILES, "model*.safetensors"]
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # the Hub's client passes on its transport's errors, of many types
        raise CheckpointError(
            f"There is no folder {name!r}, and the Hub did not give a model of that name "
            f"({first_line(error)}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error


def copy_side_files(source: Path, target: Path) -> None:
    """Those that the target lacks, without any byte order mark, which Transformers cannot read."""
    for path in {path for pattern in _SIDE_FILES for path in source.glob(pattern)}:
        if (
            path.is_file()
            and not path.name.endswith(".index.json")
            and not (target / path.name).exists()
        ):
            (target / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))


def cache_folder(model: str, settings: Mapping[str, Any]) -> Path:
    """Where this model belongs once quantized with these settings.

    A Hub model is known by its name alone, so that a second run needs no network. A local one is
    known by its files' sizes and times, so that a changed model is quantized again.
    """
    source = Path(os.path.expanduser(model))
    identity: list[Any] = [model]
    if os.path.isdir(source):
        source = source.resolve()
        files = sorted(path for path in source.iterdir() if path.is_file())
        identity = [
            str(source),
            *((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files),
        ]
    digest = hashlib.sha256(json.dumps([identity, settings, FORMAT_VERSION]).encode()).hexdigest()
    kind = "mixed" if settings.get("bits") or settings.get("size") else settings["format"]
    return cache_root() / f"{source.name[:40]}-{kind}-{digest[:16]}"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anybit"
    return Path(os.environ.get("ANYBIT_CACHE") or default).expanduser()
