"""From what a user calls a model to a folder on disk."""

import codecs
import contextlib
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
_HUB_FILE = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf)")
_SPLIT_NAME = re.compile(r"(.*)-[0-9]{5}-of-(00[0-9]{3})\.gguf")


def model_folder(model: str) -> Path:
    """A local folder as it is; a Hub name is downloaded."""
    folder = Path(os.path.expanduser(model))
    if not model or not os.path.isdir(folder):
        if _is_gguf(folder):
            raise CheckpointError(f"{model} is a GGUF file. Make a folder of it: anybit convert.")
        if os.path.exists(folder) or not _HUB_NAME.fullmatch(model):
            raise CheckpointError(
                f"{model[:200]!r} is neither a model's folder nor a Hub name like owner/model."
            )
        folder = _download(model)
    if not (folder / "config.json").is_file():
        raise _not_a_model(model)
    return folder


def gguf_file(model: str) -> Path | None:
    """A local one, or owner/model/NAME.gguf from the Hub. None if the name is neither."""
    path = Path(os.path.expanduser(model))
    if _is_gguf(path):
        return path
    if os.path.exists(path) or not model.endswith(".gguf"):
        return None
    match = _HUB_FILE.fullmatch(model)
    if not match or os.path.isdir(path.parent):
        if _HUB_NAME.fullmatch(model) and not os.path.isdir(path.parent):
            return None  # a repository may be named so
        raise CheckpointError(f"There is no file {model[:200]!r}. Check its name.")
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(match[1], name) for name in split_names(match[2])]
    except Exception as error:
        raise _not_on_the_hub("file", model, error) from error
    return Path(paths[0])


def split_names(name: str) -> list[str]:
    """Of all the files of the GGUF model that this one belongs to."""
    if not (match := _SPLIT_NAME.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{index + 1:05}-of-{match[2]}.gguf" for index in range(int(match[2]))]


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.suffix.lower() == ".gguf"


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        # The config comes first, as in Transformers. So both take the same commit, even from a
        # mirror, and a repository that is no model is refused before its weights are fetched.
        commit = Path(hf_hub_download(name, "config.json")).parent.name
        wanted = [*_SIDE_FILES, "model*.safetensors"]
        return Path(
            snapshot_download(name, revision=commit, allow_patterns=wanted, ignore_patterns=["*/*"])
        )
    except RemoteEntryNotFoundError as error:
        raise _not_a_model(name) from error
    except Exception as error:  # the Hub's client passes on its transport's errors, of many types
        raise _not_on_the_hub("folder", name, error) from error


def _not_a_model(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} has no config.json, so it is not a Transformers model. "
        f"For GGUF, name one file, as in {name.rstrip('/')}/NAME.gguf."
    )


def _not_on_the_hub(kind: str, name: str, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"There is no {kind} {name!r}, and the Hub did not give a model of that name "
        f"({first_line(error)}). "
        "Check the name and the network; a gated model needs `hf auth login`."
    )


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
    if os.path.exists(source):
        source = source.resolve()
        inside = source.glob("*") if source.is_dir() else [source]
        files = sorted(path for path in inside if path.is_file())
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
