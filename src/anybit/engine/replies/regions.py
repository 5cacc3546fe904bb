"""Reads one region of a reply, by the kind of content that a `response_template` gives it."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import regex

from anybit.engine.replies import literals
from anybit.engine.replies.cursor import Cursor, MalformedError, Reading, read_whole
from anybit.engine.replies.options import NAME_LETTERS

PATTERN_SECONDS = 2  # a model's pattern may take quadratic time, or worse

Settings = Mapping[str, Any]

_NAME = re.compile(f"{NAME_LETTERS}*")
_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")


def region_value(field: Settings, text: str, captures: Mapping[str, str]) -> Any:
    """Raises MalformedError where the text or the field's own settings are at fault."""
    try:
        value = _parsed(text, {"name": field.get("content"), "args": field.get("content_args")})
        if (shape := field.get("transform")) is None:
            return value
        if field.get("transform_each"):
            return [_filled(shape, {**captures, **each}) for each in value]
        return _filled(shape, {**captures, "content": value})
    except (ValueError, LookupError, TypeError, RecursionError, TimeoutError, regex.error) as error:
        raise MalformedError from error


def _parsed(text: str, parser: Settings | None) -> Any:
    if parser is None:
        return text
    return CONTENTS[parser.get("name") or "text"](text, parser.get("args") or {})


def _filled(shape: Any, names: Settings) -> Any:
    if isinstance(shape, dict):
        return {key: _filled(each, names) for key, each in shape.items()}
    if isinstance(shape, list):
        return [_filled(each, names) for each in shape]
    if not isinstance(shape, str) or not (placeholder := _PLACEHOLDER.fullmatch(shape)):
        return shape
    found: Any = names
    for step in placeholder[1].split("."):
        found = found[step]
    return found


def _text(text: str, settings: Settings) -> str:
    return text.strip() if settings.get("strip", True) else text


def _json(text: str, settings: Settings) -> Any:
    quotes = dict(settings.get("string_delims", ()))
    if not settings.get("allow_non_json"):
        return json.loads(literals.to_json(text, quotes))
    try:
        is_loose = quotes or settings.get("unquoted_keys")
        return json.loads(literals.to_json(text, quotes) if is_loose else text)
    except (ValueError, MalformedError):
        return _text(text, settings)


def _tags(text: str, settings: Settings) -> dict[str, Any]:
    chooser = settings.get("value_parser_by") or {"group": None, "parsers": {}}
    values: dict[str, list[Any]] = {}
    for tag in regex.finditer(settings["tag_pattern"], text, regex.S, timeout=PATTERN_SECONDS):
        named = tag.groupdict()
        parser = chooser["parsers"].get(named.get(chooser["group"]), settings.get("value_parser"))
        values.setdefault(named["key"], []).append(_parsed(named.get("value") or "", parser))
    merges = settings.get("merge_duplicates")
    return {key: each if merges and each[1:] else each[-1] for key, each in values.items()}


def _lines(text: str, settings: Settings) -> dict[str, Any]:
    lines = text.split(settings.get("line_sep", "\n"))
    pairs = [_text(each, settings).partition(settings.get("kv_sep", ":")) for each in lines]
    return {
        _text(key, settings): _parsed(_text(value, settings), settings.get("value_parser"))
        for key, separator, value in pairs
        if separator
    }


def _python_calls(cursor: Cursor) -> Reading[list[dict[str, Any]]]:
    """As in `[weather(city="Paris"), time()]`."""

    def next_name() -> Reading[str]:
        yield from cursor.spaces()
        yield from cursor.take(",")
        yield from cursor.spaces()
        return (yield from cursor.run(_NAME))

    calls = []
    yield from cursor.expect("[")
    while name := (yield from next_name()):
        arguments = {}
        yield from cursor.expect("(")
        while key := (yield from next_name()):
            yield from cursor.expect("=")
            arguments[key] = json.loads((yield from literals.whole_value(cursor)))
        yield from cursor.expect(")")
        calls.append({"name": name, "arguments": arguments})
    yield from cursor.expect("]")
    return calls


CONTENTS: Mapping[str, Callable[[str, Settings], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": lambda text, _: read_whole(text, _python_calls),
}
