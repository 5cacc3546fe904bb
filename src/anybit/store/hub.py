"""What a model's name means: a path on this machine, or something on the Hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from anybit.errors import CheckpointError, InputError

_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
_FILE = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf)")
_TAGGED = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95}):(\w[\w.+-]{0,200})")
_ADDRESS = re.compile(
    r"(?:hf://(?:models/)?|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)([^?#]*).*",
    re.IGNORECASE,
)
_PAGE = re.compile(r"([^/]+/[^/]+)/(?:tree|blob|resolve)/([^/]+)(/.+)?")
_REVISION = re.compile(r"\w[\w.+=-]{0,200}(/\w[\w.+=-]{0,200}){0,8}")
_SPLIT_NAME = re.compile(r"(.*)-[0-9]{5}-of-(00[0-9]{3})\.gguf")


@dataclass(frozen=True)
class HubModel:
    repository: str
    revision: str | None = None  # a branch, a tag or a commit; None is the main branch
    gguf: str | None = None  # one file of the repository
    tag: str | None = None  # such as Q4_K_M, which stands for a file that is yet to be found

    @property
    def name(self) -> str:
        if self.tag:
            return f"{self.repository}:{self.tag}"
        return f"{self.repository}/{self.gguf}" if self.gguf else self.repository

    def __str__(self) -> str:
        return with_revision(self.name, self.revision)


def with_revision(name: str, revision: str | None) -> str:
    return name if revision is None else f"{name}@{revision}"


def split_revision(model: str) -> tuple[str, str | None]:
    """Of NAME@REVISION. A path that exists may have any characters."""
    return (model, None) if _exists(model) else split_hub_name(model)


def split_hub_name(model: str) -> tuple[str, str | None]:
    """The name in its usual spelling, without hf.co/ and with any tag in capitals, and the
    revision that follows an @ or is part of a page's address. It does not look at the disk."""
    name, at, after = model.rpartition("@")
    name, revision = (name, after) if at else (model, None)
    if address := _ADDRESS.fullmatch(name):
        name = address[1].rstrip("/")
        if page := _PAGE.fullmatch(name):
            name = page[1] + unquote(page[3] or "")
            revision = revision or (None if page[2] == "main" else unquote(page[2]))
    if tagged := _TAGGED.fullmatch(name):
        repository, tag = tagged[1], tagged[2].upper()
        if name.endswith(".gguf"):
            return f"{repository}/{tagged[2]}", revision
        name = repository if tag == "LATEST" else f"{repository}:{tag}"  # as Ollama has them
    return name, revision


def hub_model(name: str, revision: str | None = None) -> HubModel | None:
    """Of a name in its usual spelling."""
    if match := _FILE.fullmatch(name):
        return HubModel(match[1], revision, gguf=match[2])
    if match := _TAGGED.fullmatch(name):
        return HubModel(match[1], revision, tag=match[2])
    return HubModel(name, revision) if _NAME.fullmatch(name) else None


def locate(model: str) -> Path | HubModel:
    """Without the network. A path that exists wins over a Hub name."""
    if _exists(model):
        return Path(os.path.expanduser(model))
    name, revision = split_revision(model)
    is_address = bool(_ADDRESS.fullmatch(model))
    if revision is not None and _exists(name) and not is_address:
        raise InputError(f"{name} is on this machine, and only the Hub has revisions. Drop it.")
    found = hub_model(name, None if revision == "main" else revision)
    if found and revision is not None and not _REVISION.fullmatch(revision):
        raise InputError(f"The revision {revision[:200]!r} is no branch, tag or commit.")
    is_file, beside = name.endswith(".gguf"), os.path.isdir(Path(os.path.expanduser(name)).parent)
    if found and (is_address or not (is_file and beside)):  # a repository may end in .gguf
        return found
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
