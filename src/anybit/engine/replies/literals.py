"""Rewrites a value as valid JSON while a model writes it.

Models write JSON with raw line breaks and trailing commas, Python's literals, and keys without
quotes. Gemma has its own marker around strings, within which nothing is escaped.
"""

import json
import re
from collections.abc import Mapping
from types import MappingProxyType

from anybit.engine.replies.cursor import Cursor, MalformedError, Reading, Write, read_whole

Quotes = Mapping[str, str]  # each marker that opens a raw string, with the one that closes it

NO_QUOTES: Quotes = MappingProxyType({})

_MAX_DEPTH = 100
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^:,{}\[\]<"'\n]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PLAIN = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_HEX = "0123456789abcdefABCDEF"


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def to_json(text: str, quotes: Quotes = NO_QUOTES) -> str:
    return read_whole(text, lambda cursor: whole_value(cursor, quotes))


def whole_value(cursor: Cursor, quotes: Quotes = NO_QUOTES) -> Reading[str]:
    parts: list[str] = []
    yield from value(cursor, parts.append, quotes)
    return "".join(parts)


def value(
    cursor: Cursor, write: Write, quotes: Quotes = NO_QUOTES, depth: int = 0
) -> Reading[None]:
    yield from cursor.spaces()
    if (yield from _string(cursor, write, quotes)):
        return
    if opening := (yield from cursor.take("{", "[")):
        if depth == _MAX_DEPTH:
            raise MalformedError
        write(opening)
        yield from _items(cursor, write, quotes, depth + 1, "}" if opening == "{" else "]")
        return
    word = yield from cursor.run(_WORD)
    if word.lower() not in _CONSTANTS and not _NUMBER.fullmatch(word):
        raise MalformedError
    write(_CONSTANTS.get(word.lower(), word))


def _items(cursor: Cursor, write: Write, quotes: Quotes, depth: int, closing: str) -> Reading[None]:
    separator = ""
    while True:
        yield from cursor.spaces()
        if (yield from cursor.take(closing)):
            break
        write(separator)
        if closing == "}":
            if not (yield from _string(cursor, write, quotes)):
                if not (key := (yield from cursor.run(_BARE_KEY)).strip()):
                    raise MalformedError
                write(f'"{escaped(key)}"')
            yield from cursor.expect(":")
            write(": ")
        yield from value(cursor, write, quotes, depth)
        yield from cursor.spaces()
        if not (yield from cursor.take(",")):
            yield from cursor.expect(closing)
            break
        separator = ", "
    write(closing)


def _string(cursor: Cursor, write: Write, quotes: Quotes) -> Reading[bool]:
    """Returns whether there was one."""

    def write_escaped(text: str) -> None:
        write(escaped(text))

    if not (quote := (yield from cursor.take(*quotes, *_PLAIN))):
        return False
    write('"')
    if quote in quotes:
        if not (yield from cursor.until((quotes[quote],), write_escaped)):
            raise MalformedError
    else:
        yield from cursor.run(_PLAIN[quote], write_escaped)
        while (yield from cursor.take("\\")):
            write((yield from _escape(cursor)))
            yield from cursor.run(_PLAIN[quote], write_escaped)
        yield from cursor.expect(quote)
    write('"')
    return True


def _escape(cursor: Cursor) -> Reading[str]:
    """After a backslash. One that escapes nothing, as in a regular expression, stays."""
    letter = yield from cursor.take(*"\"\\/bfnrtu'")
    if letter != "u":
        return "'" if letter == "'" else "\\" + (letter or "\\")
    digits = ""
    while len(digits) < 4 and (digit := (yield from cursor.take(*_HEX))):
        digits += digit
    return ("\\u" if len(digits) == 4 else "\\\\u") + digits
