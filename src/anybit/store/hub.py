"""What a model's name means: a path on this machine, or something on the Hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from anybit.errors import CheckpointError, InputError

_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
_FILE = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf)")
_REVISION = re.compile(r"\w[\w.+=-]{0,200}(/\w[\w.+=-]{0,200}){0,8}")
_SPLIT_NAME = re.compile(r"(.*)-[0-9]{5}-of-(00[0-9]{3})\.gguf")


@dataclass(frozen=True)
class HubModel:
    repository: str
    revision: str | None = None  # a branch, a tag or a commit; None is the main branch
    gguf: str | None = None  # one file of the repository

    @property
    def name(self) -> str:
        return f"{self.repository}/{self.gguf}" if self.gguf else self.repository

    def __str__(self) -> str:
        return with_revision(self.name, self.revision)


def with_revision(name: str, revision: str | None) -> str:
    return name if revision is None else f"{name}@{revision}"


def split_revision(model: str) -> tuple[str, str | None]:
    """Of NAME@REVISION. A path that exists may have any characters."""
    name, at, revision = model.rpartition("@")
    return (name, revision) if at and not _exists(model) else (model, None)


def locate(model: str) -> Path | HubModel:
    """Without the network. A path that exists wins over a Hub name."""
    if _exists(model):
        return Path(os.path.expanduser(model))
    name, revision = split_revision(model)
    if revision is not None and _exists(name):
        raise InputError(f"{name} is on this machine, and only the Hub has revisions. Drop it.")
    if revision is not None and not _REVISION.fullmatch(revision) and _NAME.fullmatch(name):
        raise InputError(f"The revision {revision[:200]!r} is no branch, tag or commit.")
    revision = None if revision == "main" else revision
    is_file, beside = name.endswith(".gguf"), os.path.isdir(Path(os.path.expanduser(name)).parent)
    if not beside and (match := _FILE.fullmatch(name)):
        return HubModel(match[1], revision, match[2])
    if _NAME.fullmatch(name) and not (is_file and beside):  # a repository may end in .gguf
        return HubModel(name, revision)
    if is_file:
        raise CheckpointError(f"There is no file {model[:200]!r}. Check its name.")
    raise not_a_name(model)


def not_a_name(model: str) -> CheckpointError:
    return CheckpointError(
        f"{model[:200]!r} is neither a model's folder nor a Hub name like owner/model."
    )


def split_names(name: str) -> list[str]:
    """Of all the files of the GGUF model that this one belongs to."""
    if not (match := _SPLIT_NAME.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{index + 1:05}-of-{match[2]}.gguf" for index in range(int(match[2]))]


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))
