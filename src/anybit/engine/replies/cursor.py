"""Lets a parser read a text that is still being written, as if it were whole.

A parser is a generator, which yields when it needs more. It sees the same things however the text
is cut. The cursor holds back no more than the beginning of a marker, so reading takes linear time.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The model did not keep to the syntax, or broke off."""


class Cursor:
    def __init__(self) -> None:
        self._text, self._at, self._is_last = "", 0, False
        self._passed: list[str] = []

    def feed(self, piece: str, is_last: bool) -> None:
        self._text, self._at, self._is_last = self.unread + piece, 0, is_last

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @property
    def since_mark(self) -> str:
        return "".join(self._passed)

    def mark(self, already: str = "") -> None:
        self._passed = [already]

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._is_last:
            yield
        return self._text[self._at : self._at + 1]

    def ahead(self, *literals: str) -> Reading[str]:
        """The longest of them that comes next, or nothing."""
        pattern, beginnings, longest = _compiled(literals)
        while not self._is_last and self._text[self._at : self._at + longest] in beginnings:
            yield
        return found[0] if (found := pattern.match(self._text, self._at)) else ""

    def take(self, *literals: str) -> Reading[str]:
        found = yield from self.ahead(*literals)
        return self._advance(self._at + len(found))

    def expect(self, literal: str) -> Reading[None]:
        """After any space."""
        yield from self.spaces()
        if not (yield from self.take(literal)):
            raise MalformedError

    def spaces(self) -> Reading[str]:
        return self.run(_SPACE)

    def run(self, letters: re.Pattern[str], write: Write | None = None) -> Reading[str]:
        """Passes all characters of a class. `letters` is that class with a star."""
        parts = []
        while True:
            found = letters.match(self._text, self._at)
            parts.append(self._advance(found.end() if found else self._at))
            if write:
                write(parts[-1])
            if self._at < len(self._text) or self._is_last:
                return "".join(parts)
            yield

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str]:
        """Writes what comes before the first marker. Returns that, or nothing at the end."""
        pattern, beginnings, longest = _compiled(markers)
        while True:
            text = self._text
            tails = () if self._is_last else range(max(self._at, len(text) - longest), len(text))
            certain = next((at for at in tails if text[at:] in beginnings), len(text))
            found = pattern.search(text, self._at)
            if found and found.start() < certain:
                write(self._advance(found.start()))
                return self._advance(found.end())
            write(self._advance(certain))
            if self._is_last:
                return ""
            yield

    def _advance(self, end: int) -> str:
        passed, self._at = self._text[self._at : end], end
        if passed:
            self._passed.append(passed)
        return passed


def read_whole(text: str, parser: Callable[[Cursor], Reading[Result]]) -> Result:
    """Of a text that is all there, and holds nothing else."""

    def reading() -> Reading[Result]:
        result = yield from parser(cursor)
        yield from cursor.spaces()
        return result

    cursor = Cursor()
    cursor.feed(text, is_last=True)
    try:
        next(reading())
    except StopIteration as end:
        if not cursor.unread:
            return end.value  # type: ignore[no-any-return]
    raise MalformedError


@lru_cache(maxsize=512)
def _compiled(literals: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    """A pattern for any of them, the texts that may yet grow into one, and the longest's length."""
    pattern = "|".join(map(re.escape, sorted(literals, key=len, reverse=True))) or "(?!)"
    beginnings = frozenset(each[:size] for each in literals for size in range(len(each)))
    return re.compile(pattern), beginnings, max(map(len, literals), default=0)
