"""Sorts a growing reply into reasoning, text and calls to tools."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from anybit.engine.decoding.schema import Schema
from anybit.engine.replies.calls import CallReader
from anybit.engine.replies.cursor import Cursor, MalformedError, Reading
from anybit.engine.replies.events import Event, Prose, Reply, Transcript
from anybit.engine.replies.syntaxes import CHANNEL, END, MESSAGE, START, Syntax, Thinking

# Where the prompt leaves off: before any reasoning, within it, or after it.
Stage = Literal["opening", "reasoning", "answer"]


class Reader(Protocol):
    """However the text is cut into pieces, the events add up to the same."""

    @property
    def reply(self) -> Reply: ...
    def read(self, piece: str, is_last: bool) -> list[Event]: ...


@dataclass(frozen=True, kw_only=True)
class Expected:
    syntax: Syntax
    thinking: Thinking | None = None
    stage: Stage = "opening"
    is_continued: bool = False  # the prompt has begun that stage's text
    tools: Mapping[str, Schema] = field(default_factory=dict, hash=False)
    most_calls: int | None = None  # what follows them is left out
    is_verbatim: bool = False  # a grammar holds the text, so markers in it mean nothing

    @property
    def has_begun_answer(self) -> bool:
        return self.is_continued and self.stage == "answer"


class ReplyReader:
    def __init__(self, expected: Expected) -> None:
        self._expected, self._syntax = expected, expected.syntax
        self._cursor, self._transcript = Cursor(), Transcript(expected.most_calls)
        self._calls = CallReader(expected.syntax, expected.tools, self._cursor, self._transcript)
        self._reasoning = Prose(self._transcript.reasoning, not expected.is_continued, True)
        self._text = Prose(self._transcript.text, False, holds_end=bool(expected.tools))
        self._opener: tuple[str, str] | None = None  # as it was written, and what it stands for
        self.is_reasoning = expected.stage == "reasoning"
        self._reading = self._reply()

    @property
    def reply(self) -> Reply:
        return self._transcript.reply

    @property
    def is_full(self) -> bool:
        """It has all the calls that it takes."""
        return self._transcript.is_full

    @property
    def open_call(self) -> str | None:
        """Just after calls were opened: what is written of them, in the syntax's own words."""
        if self._opener is None:
            return None
        written, meant = self._opener
        return meant + self._cursor.since_mark.removeprefix(written) + self._cursor.unread

    def read(self, piece: str, is_last: bool) -> list[Event]:
        if not self.is_full:
            self._cursor.feed(piece, is_last)
            next(self._reading, None)
        return self._transcript.take_events()

    def _reply(self) -> Reading[None]:
        yield from self._messages() if self._syntax.shape == "harmony" else self._parts()
        if not self._transcript.calls:
            self._text.release()

    def _parts(self) -> Reading[None]:
        cursor, expected, thinking = self._cursor, self._expected, self._expected.thinking
        space, follows_marker = "", expected.stage == "answer" and not expected.is_continued
        if thinking and expected.stage == "opening":
            space = yield from cursor.spaces()
            self.is_reasoning = bool((yield from cursor.take(thinking.opening)))
        if thinking and self.is_reasoning:
            yield from self._read_reasoning(thinking.closing)
            space, follows_marker = "", True
        if expected.tools or thinking:
            space += yield from cursor.spaces()
        if self.is_full:
            return
        if expected.is_verbatim and thinking and not expected.has_begun_answer:
            self._text(space.lstrip("\n"))
        elif not follows_marker:
            self._text(space)
        yield from self._answer()

    def _read_reasoning(self, closing: str) -> Reading[None]:
        opener = self._syntax.ends_reasoning if self._expected.tools else ""
        while self.is_reasoning:
            found = yield from self._cursor.until((closing, opener or closing), self._reasoning)
            self.is_reasoning = False
            if opener and found == opener:
                yield from self._read_calls(opener, self._syntax.openers[opener], self._reasoning)
                self.is_reasoning = not self._transcript.calls  # it only spoke of the marker
                if not self.is_reasoning:
                    yield from self._cursor.spaces()
                    yield from self._cursor.take(closing)

    def _answer(self) -> Reading[None]:
        cursor, syntax, expected = self._cursor, self._syntax, self._expected
        openers = tuple(syntax.openers) if expected.tools else ()
        bare = syntax.bare_openers if expected.tools and not expected.has_begun_answer else {}
        if opener := (yield from cursor.ahead(*bare)):
            yield from self._read_calls("", bare[opener], self._text)
        opener = yield from cursor.take(*openers)
        while not self.is_full:
            if opener:
                yield from self._read_calls(opener, syntax.openers[opener], self._text)
                if self.is_full:
                    return
            is_text = expected.is_verbatim and not self._transcript.calls
            if not (opener := (yield from cursor.until(() if is_text else openers, self._text))):
                return

    def _read_calls(self, written: str, meant: str, otherwise: Prose) -> Reading[None]:
        self._cursor.mark(written)
        self._opener = (written, meant)
        try:
            yield from self._calls.read(meant, is_bare=not written)
        except MalformedError:  # nothing that the model wrote is lost
            otherwise(self._cursor.since_mark)
        self._opener = None

    def _messages(self) -> Reading[None]:
        """Harmony's reply is a row of messages, each with a header that names its channel."""
        cursor, expected = self._cursor, self._expected
        openers = self._syntax.openers if expected.tools else {}
        has_header = expected.stage != "reasoning" and not expected.is_continued
        while not self.is_full:
            header: list[str] = []
            space = (yield from cursor.spaces()) if has_header else ""
            if has_header and (yield from cursor.ahead(START, CHANNEL, MESSAGE, "to=")):
                found = yield from cursor.until((MESSAGE, *openers), header.append)
                if found in openers:
                    yield from self._read_calls(found, openers[found], self._text)
                    if self.is_full:
                        return
                self.is_reasoning = found == MESSAGE and f"{CHANNEL}analysis" in "".join(header)
                if found == MESSAGE:
                    (self._reasoning if self.is_reasoning else self._text).new_paragraph()
            else:
                self._text(space)
            prose = self._reasoning if self.is_reasoning else self._text
            ends = () if expected.is_verbatim and not self.is_reasoning else (END,)
            has_header = bool((yield from cursor.until(ends, prose)))
            self.is_reasoning = False
            if not has_header:
                return
