"""The rows of JSON Lines or of one JSON document, each with the line that it starts on."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anybit.data.columns import Columns
from anybit.data.examples import Row, is_chat
from anybit.errors import InputError

_OPENING = re.compile(r"""[\s\[]*\{\s*["']|\s*\[\s*"(?:[^"\\\n]|\\.)*+"\s*,\s*\"""")
_WHOLE_RECORD = re.compile(r"""\s*\[?\{\s*["'].*\}\]?,?\s*""")
_LINES_LOOKED_AT = 20
_CHARACTERS_LOOKED_AT = 2**20
# Files that were joined end to end keep each one's byte order mark.
_BETWEEN_VALUES = re.compile(r"[\s,:\ufeff]*")


class _RepeatedKeyError(Exception):
    pass


def looks_like_json(text: str) -> bool:
    """Even if it is not valid, since a broken file of records must not pass for plain text."""
    start = text[:_CHARACTERS_LOOKED_AT]
    lines = [each for each in start.split("\n", _LINES_LOOKED_AT)[:-1] if each.strip()]
    records = sum(bool(_WHOLE_RECORD.fullmatch(each)) for each in lines)
    return bool(_OPENING.match(start)) or 2 * records > len(lines)


def json_rows(text: str, path: Path, columns: Columns) -> list[Row]:
    values = list(_values(text, 0, path))
    if len(values) == 1 and isinstance(values[0][1], dict):
        values = _unwrapped(text, *values[0], path, columns)
    rows, line, counted = [], 1, 0
    for start, value in values:
        is_array = isinstance(value, list) and not is_chat(value)
        if is_array and len(values) > 1:  # a line of ["question", "answer"] is not two texts
            is_array = not any(isinstance(each, str) for each in value)
        entries = _values(text, start + 1, path, "]") if is_array else [(start, value)]
        for number, (at, record) in enumerate(entries, 1):
            line, counted = line + text.count("\n", counted, at), at
            entry = f" (entry {number})" if is_array else ""
            rows.append((f"{path}, line {line}{entry}", record))
    return rows


def _unwrapped(
    text: str, start: int, document: dict[str, Any], path: Path, columns: Columns
) -> list[tuple[int, Any]]:
    """The list in a document such as {"data": [...]}. Any other document is itself a row."""
    lists = [key for key, each in document.items() if isinstance(each, list) and not is_chat(each)]
    others = [key for key in document if key not in lists]
    if not lists or any(map(columns.part_of, others)):
        return [(start, document)]
    if len(lists) > 1:
        raise InputError(
            f"{path} holds several lists: {', '.join(map(repr, lists))}. Give one list of examples."
        )
    if others:
        left_out = ", ".join(map(repr, others))
        warnings.warn(f"{path}: {lists[0]!r} is read, and not {left_out}.", stacklevel=2)
    keys_and_values = list(_values(text, start + 1, path, "}"))
    return [keys_and_values[2 * list(document).index(lists[0]) + 1]]


def _values(text: str, at: int, path: Path, closer: str = "") -> Iterator[tuple[int, Any]]:
    """Each value from `at` to the closing bracket or the end, after the place where it starts."""
    # pandas writes NaN for an empty cell.
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)
    while True:
        start = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        if text[start : start + 1] == closer:
            return
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError, _RepeatedKeyError) as error:
            at, problem = _fault(text, start, error)
            line = text.count("\n", 0, at) + 1
            raise InputError(f"{path}, line {line} {problem}") from error
        yield start, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise _RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


def _fault(text: str, start: int, error: Exception) -> tuple[int, str]:
    """Where the value that begins at `start` goes wrong, and how."""
    if isinstance(error, RecursionError):
        return start, "is nested too deeply. Flatten it."
    if isinstance(error, _RepeatedKeyError):
        return start, f"begins a value that has the key {error.args[0]!r} twice. Remove one."
    if not isinstance(error, json.JSONDecodeError):
        return start, "begins a value with a number that is too long. Put it in quotes."
    at, reason = error.pos, error.msg.removesuffix(" at")
    # The parser notices a missing or a spare mark only at the next one, which may be lines later.
    if at > start and (following := text[at : at + 1]) in '[]{}"':
        at = start + len(text[start:at].rstrip()) - 1
        if text[at] == "," and following in ("]", "}"):
            reason = f"a comma before the closing {following}"
    return at, f"is not valid JSON ({reason}). Mend it, or remove it."
