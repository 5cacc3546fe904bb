"""Reads files of text or of JSON Lines, as people save them."""

import codecs
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anybit.errors import InputError

MAX_TEXT_BYTES = 2**26
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

Chat = list[dict[str, Any]]

_MESSAGE_EXTRAS = ("name", "reasoning_content", "tool_calls", "tool_call_id")
_SHAPES = (
    'Write {"text": ...}, {"prompt": ..., "completion": ...} or '
    '{"messages": [{"role": ..., "content": ...}]}.'
)


@dataclass(frozen=True)
class Example:
    content: str | Chat
    place: str  # names it in an error
    prompt_size: int | None = (
        None  # the characters or messages before its completion, if it has one
    )
    tools: list[Any] | None = None


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Line ends become newlines."""
    most_bytes = most_bytes or MAX_TEXT_BYTES
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a text file.") from error
    if len(data) > most_bytes:
        raise InputError(f"{path} is over the limit of {most_bytes >> 20} MiB. Use a part of it.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path} holds NUL bytes (line {line}), so it is not UTF-8 text. Save it as UTF-8."
        )
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file with text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_examples(path: Path, most_bytes: int | None = None) -> list[Example]:
    """JSON Lines if the name or the first line says so; anything else is one text."""
    text = read_text(path, most_bytes)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    suffix = path.suffix.lower()
    is_document = suffix == ".json" or (suffix in JSON_SUFFIXES and lines[0][1].lstrip()[0] == "[")
    if is_document and (whole := _json_or_none(text)) is not None:
        records = whole if isinstance(whole, list) and not _is_chat(whole) else [whole]
        return [as_example(each, f"{path}, entry {at}") for at, each in enumerate(records, 1)]
    if suffix not in JSON_SUFFIXES and not isinstance(_json_or_none(lines[0][1]), dict):
        return [Example(text, str(path))]
    return [_parse_line(line, f"{path}, line {number}") for number, line in lines]


def as_example(record: object, place: str) -> Example:
    if isinstance(record, Mapping):
        fields = _lowered(record)
        if fields.get("messages") is not None:
            return Example(_chat(fields["messages"], place), place, tools=_tools(fields, place))
        if "text" not in fields and {"prompt", "completion"} <= fields.keys():
            prompt, completion = fields["prompt"], fields["completion"]
            if isinstance(prompt, list) and isinstance(completion, list):
                chat = _chat(prompt + completion, place)
                return Example(chat, place, len(prompt), _tools(fields, place))
            return Example(_text(prompt, place) + _text(completion, place), place, len(prompt))
        if "text" not in fields:
            raise InputError(f"{place} has neither text nor messages. {_SHAPES}")
        record = fields["text"]
    elif isinstance(record, list | tuple):
        return Example(_chat(record, place), place)
    return Example(_text(record, place), place)


def is_example(record: object) -> bool:
    """As opposed to a batch of tensors."""
    if isinstance(record, Mapping):
        fields = _lowered(record)
        return any(
            isinstance(fields.get(key), str | list) for key in ("text", "messages", "prompt")
        )
    return isinstance(record, str) or _is_chat(record)


def _is_chat(record: object) -> bool:
    return isinstance(record, list | tuple) and any(
        isinstance(each, Mapping) and "role" in _lowered(each) for each in record[:1]
    )


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parse_line(line: str, place: str) -> Example:
    try:
        # Files that were joined end to end keep each one's byte order mark.
        record = json.loads(line.strip().lstrip("\ufeff"))
    except RecursionError as error:
        raise InputError(f"{place} is nested too deeply. {_SHAPES}") from error
    except ValueError as error:
        reason = getattr(error, "msg", "a number is too long")
        raise InputError(
            f"{place} is not valid JSON ({reason}). Each line must hold one whole object."
        ) from error
    return as_example(record, place)


def _lowered(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}


def _chat(messages: object, place: str) -> Chat:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"{place} has no list of messages. {_SHAPES}")
    chat = []
    for number, message in enumerate(messages, 1):
        fields = _lowered(message) if isinstance(message, Mapping) else {}
        role, content = fields.get("role"), fields.get("content")
        if content is None and fields.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
            content = "".join(_text(part.get("text", ""), place) for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise InputError(f"{place}: message {number} needs a role and a content. {_SHAPES}")
        turn = {key: fields[key] for key in _MESSAGE_EXTRAS if fields.get(key) is not None}
        turn |= {"role": _text(role, place).strip().lower(), "content": _text(content, place)}
        chat.append(turn)
    return chat


def _tools(fields: Mapping[str, Any], place: str) -> list[Any] | None:
    if not isinstance(tools := fields.get("tools"), list | None):
        raise InputError(f'{place} has "tools" that are not a list. Give a list of JSON schemas.')
    return tools or None


def _text(value: object, place: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else type(value).__name__
        raise InputError(f"{place} has {found} where text is needed. {_SHAPES}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place} holds half of a surrogate pair, at character {error.start}. Remove it."
        ) from error
    return value
