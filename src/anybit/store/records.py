"""What names an entry of the cache, and what it says of itself. Reading them needs no torch."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anybit.checkpoint.config import read_json
from anybit.errors import CheckpointError
from anybit.store.hub import HubModel, hub_model, split_names
from anybit.store.root import cache_root

RECORD = "anybit-cache.json"
CONVERTED = {"format": "converted"}  # the settings of another library's model, once imported
# Every key of a quantized copy has these, in this order. A later setting counts only where it is
# not at its default, so that adding one loses no entry.
FIRST_SETTINGS = (
    *("format", "group_size", "offsets", "effort", "bits", "size", "embedding_format"),
    *("activations", "skip", "overrides"),
)
ENTRY_NAME = re.compile(r"(?P<model>.*)-(?P<kind>[a-z0-9_]+)-(?P<key>[0-9a-f]{16})")
# Part of every key. It stays when the format's version rises, since older entries still load.
_KEY_VERSION = 1


@dataclass(frozen=True)
class Record:
    model: str  # its Hub name, with its owner, or its path
    revision: str | None  # as it was asked for
    commit: str | None  # that the entry was made from, or a later one with the same files
    settings: dict[str, Any]
    files: dict[str, str]  # the SHA-256 of each, but for the weights, which have checksums
    gguf_importer: int | None  # None for any other source

    @property
    def source(self) -> Path | HubModel:
        is_local = os.path.isabs(self.model)
        return (not is_local and hub_model(self.model, self.revision)) or Path(self.model)


def read_record(folder: Path) -> Record | None:
    """None if it is missing or damaged."""
    with suppress(CheckpointError, TypeError):
        record = Record(**read_json(folder / RECORD))
        parts = record.model, record.revision or "", record.settings, record.files
        if list(map(type, parts)) == [str, str, dict, dict]:
            return record
    return None


def entry_folders() -> list[Path]:
    """Other folders that a user keeps beside them are left out."""
    found = (each for each in cache_root().glob("*") if ENTRY_NAME.fullmatch(each.name))
    return sorted(filter(os.path.isdir, found))


def entry_key(source: Path | HubModel, settings: Mapping[str, Any]) -> str:
    """A Hub model is known by its name, so that a warm start needs no download. A local one is
    known by its files' sizes and times, so that a changed model is quantized again."""
    identity = _local_identity(source) if isinstance(source, Path) else [str(source)]
    key = json.dumps([identity, dict(settings), _KEY_VERSION]).encode()
    return hashlib.sha256(key).hexdigest()[:16]


def _local_identity(source: Path) -> list[Any]:
    from anybit.checkpoint.side_files import side_files

    source = source.resolve()
    if source.is_dir():
        folder, files = source, {*source.glob("*"), *side_files(source)}
    else:
        folder, files = source.parent, {source.with_name(each) for each in split_names(source.name)}
    states = {path: path.stat() for path in sorted(files) if path.is_file()}
    return [
        str(source),
        *(
            (path.relative_to(folder).as_posix(), status.st_size, status.st_mtime_ns)
            for path, status in states.items()
        ),
    ]
