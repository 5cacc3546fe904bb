"""What the columns of a data file stand for: by their usual names, or as the user names them."""

import os
import re
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path

# The parts of an example, each with the usual names of its column.
_USUAL_NAMES = {
    "text": ("text", "content", "document"),
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "prompt": ("prompt",),
    "instruction": ("instruction", "question", "query", "problem", "user", "human"),
    "input": ("input", "context"),
    "completion": ("completion", "response", "output", "answer", "solution", "target", "assistant"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
_PART_OF = {name: part for part, names in _USUAL_NAMES.items() for name in names}

# No part of an example, but leaving one out would change what the row teaches.
_OTHER_CONTENT = re.compile(r"role|label|chosen|rejected|reasoning|(image|audio|video)s?(_.*)?")
_METADATA = re.compile(
    r"(.*_)?(id|idx|index|uuid|hash|url|path|source|score|date|time|timestamp|type|count|split)s?"
    r"|meta|metadata|title|author|category|topic|subject|domain|tags|lang|language|licen[cs]e"
    r"|dataset|subset|task|model|generator|difficulty|rating|version|created(_at)?|file_?name"
)
_ONE_WORD = re.compile(r"[!-~]*|[\W\d_TZ]*")  # a code, a number or a date


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """The same for "System Prompt" and "system_prompt"."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The columns that a user named. docs/data.md describes each."""

    text: str | None = None
    messages: str | None = None
    prompt: str | None = None
    instruction: str | None = None
    completion: str | None = None
    system: str | None = None

    @cached_property
    def named(self) -> dict[str, str]:
        """Each part's column."""
        return {part: name for part, name in asdict(self).items() if name is not None}

    @cached_property
    def _parts(self) -> dict[str, str]:
        usual = {name: part for name, part in _PART_OF.items() if part not in self.named}
        return usual | {plain_name(name): part for part, name in self.named.items()}

    def part_of(self, column: str) -> str | None:
        return self._parts.get(plain_name(column))

    def knows(self, column: str) -> bool:
        name = plain_name(column)
        return name in _PART_OF or self.part_of(column) is not None or _is_other_name(name)


@dataclass(frozen=True)
class DataFile:
    """It stands wherever a data file's path does."""

    path: Path
    columns: Columns = Columns()

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return str(self.path)


def is_metadata(column: str, value: object) -> bool:
    """Whether a value only describes its row, as an id or a score does."""
    name = plain_name(column)
    if name in _PART_OF or _OTHER_CONTENT.fullmatch(name):
        return False
    if _METADATA.fullmatch(name):
        return True
    if isinstance(value, str):
        return bool(_ONE_WORD.fullmatch(value.strip()))
    return not isinstance(value, list | tuple | dict | bytes)


def _is_other_name(name: str) -> bool:
    return bool(_OTHER_CONTENT.fullmatch(name) or _METADATA.fullmatch(name))
