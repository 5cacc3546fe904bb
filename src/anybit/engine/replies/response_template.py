"""Reads a reply by the `response_template` in a model's tokenizer_config.json.

That is Transformers' format. It has fields, each with patterns that open and close its regions. One
field may have no opening, and takes the text between the others.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from anybit.engine.replies import literals
from anybit.engine.replies.calls import BareArgument
from anybit.engine.replies.cursor import MalformedError
from anybit.engine.replies.events import Event, Prose, Reply, Transcript
from anybit.engine.replies.reader import Expected
from anybit.engine.replies.regions import CONTENTS, PATTERN_SECONDS, Settings, region_value
from anybit.engine.replies.syntaxes import Thinking
from anybit.engine.text.messages import REASONING_KEYS

_CONTEXT = 64  # characters that stay, for patterns that look behind
_SHORT = 256  # a longer undecided text is searched again only when it has grown by a quarter


class _Delimiter:
    def __init__(self, source: str) -> None:
        self.whole = regex.compile(source, regex.S)
        # It never matches, so a partial search finds where more text could change the outcome.
        self.undecided = regex.compile(f"(?:{source})(*FAIL)", regex.S)

    @classmethod
    def of(cls, settings: Settings, key: str) -> "_Delimiter | None":
        if key in settings:
            given = [settings[key]] if isinstance(settings[key], str) else settings[key]
            return cls("|".join(map(regex.escape, sorted(given, key=len, reverse=True))))
        return cls(settings[f"{key}_pattern"]) if f"{key}_pattern" in settings else None


@dataclass(frozen=True, eq=False)
class _Field:
    name: str
    settings: Settings
    opening: _Delimiter | None
    closing: _Delimiter | None


class ResponseTemplate:
    def __init__(self, given: Any) -> None:
        """Raises ValueError for one that it cannot follow."""
        try:
            if given.get("version", 1) != 1:
                raise ValueError(f"its version is {given['version']!r}")
            self.fields = [
                _Field(name, each, _Delimiter.of(each, "open"), _Delimiter.of(each, "close"))
                for name, each in given["fields"].items()
            ]
            self._anchor = _Delimiter.of(given, "start_anchor")
            for each in self.fields:
                if (content := each.settings.get("content", "text")) not in CONTENTS:
                    raise ValueError(f"there is no content {content!r}")
        except (AttributeError, KeyError, TypeError, regex.error) as error:
            raise ValueError(repr(error)) from error
        self.default = next((each for each in self.fields if not each.opening), None)
        self._words = json.dumps(given["fields"], ensure_ascii=False).replace("\\", "")

    def mentions(self, token: str) -> bool:
        return token in self._words

    def field(self, *names: str) -> _Field | None:
        return next((each for each in self.fields if each.name in names), None)

    @property
    def thinking(self) -> Thinking | None:
        """If plain texts open and close the reasoning."""
        field = self.field(*REASONING_KEYS)
        opening, closing = (field.settings.get(key) if field else None for key in ("open", "close"))
        if isinstance(opening, str) and isinstance(closing, str):
            return Thinking(opening.strip(), closing.strip(), closing)
        return None

    def reader(
        self, expected: Expected, begun: str = "", end_tokens: Sequence[str] = ()
    ) -> "_TemplateReader":
        """`end_tokens` are never in the text, though a pattern may count on one."""
        return _TemplateReader(self, expected, begun, end_tokens)

    def begun(self, prompt: str) -> str:
        """What the prompt has written of the reply."""
        anchors = list(self._anchor.whole.finditer(prompt)) if self._anchor else []
        return prompt[anchors[-1].end() :] if anchors else ""


class _TemplateReader:
    def __init__(
        self, template: ResponseTemplate, expected: Expected, begun: str, end_tokens: Sequence[str]
    ) -> None:
        self._template, self._expected, self._end_tokens = template, expected, end_tokens
        self._transcript = transcript = Transcript(expected.most_calls)
        content = template.field("content")
        self._strips = not content or content.settings.get("content_args", {}).get("strip", True)
        trims = self._strips and not expected.is_continued
        self._text = Prose(transcript.text, trims, holds_end=self._strips)
        self._reasoning = Prose(transcript.reasoning, not expected.is_continued, holds_end=True)
        self._buffer, self._at, self._given = begun, 0, len(begun)
        self._pieces: list[str] = []
        self._unsearched = 0
        self._found: dict[Any, Any] = {}  # by pattern, while the buffer stays the same
        self._waiting = [each for each in template.fields if each.opening]
        self._enter(template.default)

    @property
    def reply(self) -> Reply:
        return self._transcript.reply

    def read(self, piece: str, is_last: bool) -> list[Event]:
        self._pieces.append(piece)
        self._unsearched += len(piece)
        held = len(self._buffer) - self._at
        if is_last or held < _SHORT or 4 * self._unsearched > held:
            done = max(0, self._at - _CONTEXT)
            self._buffer = "".join([self._buffer[done:], *self._pieces])
            self._at, self._given = self._at - done, self._given - done
            self._pieces, self._unsearched, self._found = [], 0, {}
            while self._step(is_last):
                pass
        return self._transcript.take_events()

    def _enter(self, field: _Field | None, opening: Any = None) -> None:
        self._field, self._body = field, [""]
        self._opening = opening[0] if opening else ""
        self._captures = _captures(opening)

    def _watched(self) -> Iterator[tuple[_Delimiter, _Field | None]]:
        """Each with the field that it opens."""
        field = self._field
        if field is self._template.default:
            for each in self._waiting:
                if each.opening and (each.name != "tool_calls" or self._expected.tools):
                    yield each.opening, each
        if field and field.closing:
            yield field.closing, None

    def _step(self, is_last: bool) -> bool:
        """Passes the next delimiter, if there certainly is one."""
        buffer, certain, matches = self._buffer, len(self._buffer), []
        is_in_region = self._field is not self._template.default
        for delimiter, opened in self._watched():
            if not is_last and (undecided := self._search(delimiter.undecided, partial=True)):
                certain = min(certain, undecided.start())
            if match := self._search(delimiter.whole, partial=False):
                if not is_last and buffer[match.end() : match.end() + 2] in ("", "\n"):  # as for $
                    certain = min(certain, match.start())
                elif match[0] or (match.start() < len(buffer) if opened else is_in_region):
                    matches.append((match, opened))
        first = min(matches, key=lambda each: (each[0].start(), -each[0].end()), default=None)
        if first and first[0].start() < certain:
            match, opened = first
            self._pass(match.start())
            self._close(None if opened else match)
            self._at = match.end()
            self._enter(opened or self._template.default, match if opened else None)
            if opened and not (opened.settings.get("repeats") and match[0]):
                self._waiting.remove(opened)
            return True
        if is_last:
            self._finish()
        else:
            self._pass(certain)
        return False

    def _search(self, pattern: Any, partial: bool) -> Any:
        found = self._found.get(pattern)
        if pattern not in self._found or (found and found.start() < self._at):
            try:
                found = pattern.search(
                    self._buffer, self._at, partial=partial, timeout=PATTERN_SECONDS
                )
            except TimeoutError:
                found = None
            self._found[pattern] = found
        return found

    def _finish(self) -> None:
        size, match = len(self._buffer), None
        if self._field and (closing := self._field.closing):
            start = max(self._at, size - _SHORT)
            ends = (closing.whole.search(self._buffer + each, start) for each in self._end_tokens)
            match = next((each for each in ends if each and each.start() <= size), None)
        self._pass(match.start() if match else size)
        self._close(match, is_last=True)

    def _prose(self) -> Prose | None:
        name = self._field.name if self._field else ""
        return (
            self._reasoning if name in REASONING_KEYS else self._text if name == "content" else None
        )

    def _pass(self, end: int) -> None:
        if self._transcript.is_full:
            pass
        elif prose := self._prose():
            prose(self._buffer[max(self._at, self._given) : end] if end > self._given else "")
        else:
            self._body.append(self._buffer[self._at : end])
        self._at = end

    def _close(self, closing: Any, is_last: bool = False) -> None:
        field, body = self._field, "".join(self._body)
        if field and field.opening and (prose := self._prose()):
            prose.new_paragraph()
        if not field or field.name != "tool_calls" or self._transcript.is_full:
            return
        try:
            found = region_value(field.settings, body, self._captures | _captures(closing))
            calls = [
                self._call(field, each) for each in (found if type(found) is list else [found])
            ]
            # Tags that were cut off would read as a call with fewer arguments.
            if (
                field.closing
                and not closing
                and is_last
                and "json" not in str(field.settings.get("content"))
            ):
                raise MalformedError
        except MalformedError:
            self._text(self._opening + body + (closing[0] if closing and not is_last else ""))
            return
        for name, arguments in calls:
            if not self._transcript.is_full:
                self._transcript.start_call(name)
                self._transcript.arguments(arguments)
                self._transcript.end_call()

    def _call(self, field: _Field, found: Any) -> tuple[str, str]:
        function = found.get("function", found) if isinstance(found, dict) else None
        if not isinstance(function, dict) or str(function.get("name")) not in self._expected.tools:
            raise MalformedError
        name, arguments = function["name"], function.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(literals.to_json(arguments))
        if not isinstance(arguments, dict):
            raise MalformedError
        has_quotes = field.settings.get("content") in ("json", "python-call-list")
        is_typed = "value_parser_by" in field.settings.get("content_args", {})
        pairs = []
        for key, value in arguments.items():
            argument = BareArgument(self._expected.tools[name], key)
            types = argument.types
            text = json.dumps(value, ensure_ascii=False)
            if (
                isinstance(value, str)
                and types
                and not (is_typed or (has_quotes and "string" in types))
            ):
                text = argument.as_json(value)
            pairs.append(f'"{literals.escaped(key)}": {text}')
        return name, literals.to_json(f"{{{', '.join(pairs)}}}")  # which refuses NaN


def _captures(match: Any) -> dict[str, str]:
    named = match.groupdict() if match else {}
    return {name: text for name, text in named.items() if text is not None}
