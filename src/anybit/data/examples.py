"""Turns rows, in the shapes that data sets have, into texts, completions and chats."""

import contextlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anybit.data.columns import Columns, is_metadata, plain_name
from anybit.errors import InputError

Chat = list[dict[str, Any]]
Row = tuple[str, Any]  # its place, and what it holds

NAME_COLUMNS = (
    "Name the columns to read with --text-column or --messages-column, or with "
    "--completion-column and either --prompt-column or --instruction-column."
)

# The parts that can lead a row, the likeliest first, each with those that may stand beside it.
_SHAPES = {
    "messages": ("completion", "system", "tools"),
    "prompt": ("input", "completion", "system", "history", "tools"),
    "instruction": ("input", "completion", "system", "history", "tools"),
    "text": (),
    "input": ("completion", "system", "history", "tools"),  # as a prompt
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant"} | {r: r for r in ("system", "user", "assistant")}


@dataclass(frozen=True, slots=True)
class Example:
    """A text, a prompt and its completion as one text, or a chat."""

    content: str | Chat
    place: str  # names it in an error
    prompt_size: int | None = None  # the characters or messages before a completion
    tools: list[Any] | None = None
    is_whole_file: bool = False


def as_examples(rows: Sequence[Row], source: str, columns: Columns) -> list[Example]:
    """Empty rows are passed over. One warning names the columns that were left out."""
    records = [record for _, record in rows if isinstance(record, Mapping)]
    _check_named_columns(records, source, columns)
    # Only a chat has a place for these, and a file's prompts must all be read alike.
    filled = {name for record in records for name, each in record.items() if not _is_empty(each)}
    has_chats = any(columns.part_of(str(name)) in ("system", "history", "tools") for name in filled)
    examples: list[Example] = []
    left_out: dict[str, None] = {}
    for place, record in rows:
        if isinstance(record, Mapping):
            fields = _Fields(record, place, columns)
            if not fields.is_blank:
                examples.append(example := fields.example(has_chats))
                left_out |= dict.fromkeys(fields.left_out_of(example))
        elif isinstance(record, list | tuple) and record:
            examples.append(Example(_chat(record, place), place))
        elif not _is_empty(record) and _text(record, place).strip():
            examples.append(Example(_text(record, place), place))
    if left_out:
        warnings.warn(f"{source}: these columns are left out: {_listed(left_out)}.", stacklevel=2)
    return examples


def is_example(record: object) -> bool:
    """As opposed to a batch of tensors."""
    if isinstance(record, Mapping):
        return any(
            Columns().part_of(str(name)) in _SHAPES and (isinstance(value, str) or is_chat(value))
            for name, value in record.items()
        )
    return isinstance(record, str) or is_chat(record)


def is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(first, Mapping) and any(str(key).lower() in ("role", "from") for key in first)
        for first in value[:1]
    )


class _Fields:
    """One row's values, by the part of an example that each is."""

    def __init__(self, record: Mapping[Any, Any], place: str, columns: Columns) -> None:
        self._place, self._columns = place, columns
        self._record = {str(name): value for name, value in record.items()}
        self._unread = {name: each for name, each in self._record.items() if not _is_empty(each)}
        self._names: dict[str, str] = {}  # each part's column; one with a value comes first
        for name in (*self._unread, *self._record):
            if part := columns.part_of(name):
                self._names.setdefault(part, name)
        self._used: dict[str, str] = {}

    @property
    def is_blank(self) -> bool:
        has_its_columns = bool(self._names) or not self._unread
        return has_its_columns and all(
            is_metadata(name, value) if self._columns.part_of(name) is None else _is_space(value)
            for name, value in self._unread.items()
        )

    def example(self, has_chats: bool) -> Example:
        lead, place = self._lead(), self._place
        parts = {part: self._take(part) for part in (lead, *_SHAPES[lead])}
        if lead == "text":
            if is_chat(parts[lead]):
                return Example(_chat(parts[lead], place), place)
            return Example(_text(parts[lead], place), place)
        opening, completion = parts.pop(lead), parts["completion"]
        if lead == "messages":
            return self._chat_example(_chat(_parsed(opening), place), parts)
        if completion is None:
            raise InputError(
                f"{place} has {self._used[lead]!r} and no completion. Add one, or remove the row. "
                f"Its columns are {_listed(self._record)}. {NAME_COLUMNS}"
            )
        if is_chat(_parsed(completion)) and is_chat(_parsed(opening)):  # as a table has them
            opening, parts["completion"] = _parsed(opening), _parsed(completion)
        if is_chat(opening):
            self._put_back("input", "history")
            return self._chat_example(_chat(opening, place), parts)
        pieces = (each for each in (opening, parts.get("input")) if each is not None)
        prompt = "\n\n".join(_cell(each, place) for each in pieces)
        if lead == "instruction" or has_chats or is_chat(completion):
            chat = [*_history(parts["history"], place), {"role": "user", "content": prompt}]
            return self._chat_example(chat, parts, learns_all=True)
        return Example(prompt + _cell(completion, place), place, len(prompt))

    def left_out_of(self, example: Example) -> list[str]:
        """Metadata, copies of what was read, and whatever the user did not choose."""
        is_chosen = bool(self._columns.named.keys() - {"system"})
        for name, value in () if is_chosen else self._unread.items():
            if not is_metadata(name, value) and not _repeats(value, example):
                flags = (
                    f"--{part}-column {each!r}"
                    for part, each in self._used.items()
                    if hasattr(Columns, part)
                )
                choice = " ".join(flags)
                raise InputError(
                    f"{self._place} has {name!r} beside {_listed(self._used.values())}, and it "
                    f"would be left out. If that is right, give {choice}. {NAME_COLUMNS}"
                )
        return list(self._unread)

    def _lead(self) -> str:
        named = self._columns.named
        leads = [part for part in _SHAPES if part in named] or [
            part
            for part in _SHAPES
            if part in self._names and named.keys() <= {part, *_SHAPES[part]}
        ]
        filled = [part for part in leads if self._names.get(part) in self._unread]
        if "text" in filled and self._names.get("completion") not in self._unread:
            filled = [part for part in filled if part in ("messages", "text")]
        prompt = self._record[self._names["prompt"]] if "prompt" in self._names else None
        if not filled and "prompt" in leads and prompt == "":
            return "prompt"  # which may be empty, though not null
        if not filled:
            raise InputError(
                f"{self._place} has no text, messages, prompt or instruction. Its columns are "
                f"{_listed(self._record)}. {NAME_COLUMNS}"
            )
        return filled[0]

    def _take(self, part: str) -> Any:
        name = self._names.get(part)
        if name is None or (name not in self._unread and part != "prompt"):
            return None
        self._used[part] = name
        return self._unread.pop(name, None)

    def _put_back(self, *parts: str) -> None:
        for name in filter(None, (self._used.pop(part, None) for part in parts)):
            self._unread[name] = self._record[name]

    def _chat_example(self, chat: Chat, parts: dict[str, Any], learns_all: bool = False) -> Example:
        place, completion, prompt_size = self._place, parts["completion"], None
        if parts["system"] is not None:
            system = {"role": "system", "content": _text(parts["system"], place)}
            if chat[0]["role"] == "system" and chat[0] != system:
                raise InputError(f"{place} has two different system prompts. Remove one.")
            chat = chat if chat[0] == system else [system, *chat]
        if is_chat(completion):
            prompt_size, chat = len(chat), chat + _chat(completion, place)
        elif chat[-1]["role"] == "assistant":
            self._put_back("completion")  # it answers nothing, though it may be a copy
        elif completion is not None:
            answer = {"role": "assistant", "content": _cell(completion, place)}
            prompt_size, chat = len(chat), [*chat, answer]
        tools = _tools(parts["tools"], place)
        return Example(chat, place, None if learns_all else prompt_size, tools)


def _check_named_columns(records: list[Mapping[Any, Any]], source: str, columns: Columns) -> None:
    named = columns.named
    if named and not any(named.keys() <= {lead, *rest} for lead, rest in _SHAPES.items()):
        flags = " and ".join(f"--{part}-column" for part in named)
        raise InputError(f"{flags} do not go together. {NAME_COLUMNS}")
    if len(set(map(plain_name, named.values()))) < len(named):
        raise InputError("Two flags name the same column. Give each a column of its own.")
    found = dict.fromkeys(str(name) for record in records for name in record) if named else {}
    for part, name in named.items():
        if part not in map(columns.part_of, found):
            raise InputError(
                f"{source} has no column {name!r} for --{part}-column. Its columns are "
                f"{_listed(found) or 'unnamed'}."
            )


def _chat(messages: object, place: str) -> Chat:
    """Only what is particular to files. The tokenizer checks each message, as for a server."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f'{place} has no list of messages. Write [{{"role": ..., "content": ...}}], as JSON. '
            f"{NAME_COLUMNS}"
        )
    return [_message(each, f"{place}: message {at}") for at, each in enumerate(messages, 1)]


def _message(given: object, place: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"{place} needs a role and a content.")
    message: dict[str, Any] = {}
    for key, value in given.items():
        name = plain_name(str(key))
        if (name := _SHAREGPT_KEYS.get(name, name)) in message and value is not None:
            raise InputError(f"{place} has its {name} twice. Remove one.")
        message |= {} if value is None else {name: value}
    if not isinstance(role := message.get("role"), str) or len(message) < 2:
        raise InputError(f"{place} needs a role and a content.")
    return message | {"role": _ROLES.get(plain_name(role), role)}


def _history(pairs: object, place: str) -> Chat:
    """Alpaca's earlier turns."""
    pairs = [] if pairs is None else _parsed(pairs)
    if is_chat(pairs):
        return _chat(pairs, place)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError(f"{place} has a history that is no list of [question, answer] pairs.")
    return [
        {"role": role, "content": _text(each, place)}
        for pair in pairs
        for role, each in zip(("user", "assistant"), pair, strict=True)
    ]


def _tools(given: object, place: str) -> list[Any] | None:
    tools = [] if given is None else _parsed(given)
    if not isinstance(tools, list) or not all(isinstance(each, Mapping) for each in tools):
        raise InputError(f"{place} has tools that are no list of JSON objects. Give such a list.")
    return tools or None


def _parsed(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _cell(value: object, place: str) -> str:
    """An answer of 4 is the same in JSON as in CSV."""
    return json.dumps(value) if isinstance(value, int | float) else _text(value, place)


def _text(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place} has {type(value).__name__} where text is needed. Give a string.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place} holds half of a surrogate pair, at character {error.start}. Remove it."
        ) from error
    return value


def _repeats(value: object, example: Example) -> bool:
    content = example.content
    if isinstance(content, str):
        return value in (content, content[: example.prompt_size], content[example.prompt_size :])
    return value == content or any(value == each.get("content") for each in content)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _is_space(value: object) -> bool:
    return isinstance(value, str) and value.isspace()


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
