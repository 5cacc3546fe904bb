"""What a reply is made of, as it grows and when it is whole."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """A call's pieces join to a JSON object. If the model breaks off, the object stays unclosed,
    and all that it wrote of the call follows as text."""

    index: int
    text: str


Event = Reasoning | Text | CallStart | Arguments


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Reply:
    reasoning: str
    text: str
    calls: list[Call]  # only those that are whole

    def message(self) -> dict[str, Any]:
        """For the chat's next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


class Prose:
    """Passes text on, but for the space around it, which beside a marker is only layout."""

    def __init__(self, write: Callable[[str], None], trims_start: bool, holds_end: bool) -> None:
        self._write, self.trims_start, self.holds_end = write, trims_start, holds_end
        self._space: list[str] = []
        self._has_text = False

    def __call__(self, text: str) -> None:
        text = text.lstrip() if self.trims_start else text
        if body := text.rstrip() if self.holds_end else text:
            self._write("".join([*self._space, body]))
            self._space, self._has_text, self.trims_start = [], True, False
        self._space.append(text[len(body) :])

    def new_paragraph(self) -> None:
        if self._has_text:
            self._space, self.trims_start = ["\n\n"], True

    def release(self) -> None:
        """No marker followed after all."""
        self._write("".join(self._space))
        self._space = []


class Transcript:
    """Collects what a reader finds, both as events and as a reply."""

    def __init__(self, most_calls: int | None) -> None:
        self.calls: list[Call] = []
        self._most_calls = most_calls
        self._parts: dict[type, list[str]] = {Reasoning: [], Text: [], Arguments: []}
        self._events: list[Event] = []
        self._kind: type = Text
        self._pending: list[str] = []  # of that kind, and not yet an event
        self._call = CallStart(-1, "", "")

    @property
    def is_full(self) -> bool:
        return len(self.calls) == self._most_calls

    @property
    def reply(self) -> Reply:
        return Reply("".join(self._parts[Reasoning]), "".join(self._parts[Text]), list(self.calls))

    def reasoning(self, text: str) -> None:
        self._add(Reasoning, text)

    def text(self, text: str) -> None:
        self._add(Text, text)

    def start_call(self, name: str) -> None:
        self._flush()
        # Mistral's templates take back only ids of nine letters and digits.
        self._call = CallStart(self._call.index + 1, secrets.token_hex(5)[:9], name)
        self._events.append(self._call)
        self._parts[Arguments] = []

    def arguments(self, text: str) -> None:
        self._add(Arguments, text)

    def end_call(self) -> None:
        self.calls.append(Call(self._call.id, self._call.name, "".join(self._parts[Arguments])))

    def take_events(self) -> list[Event]:
        self._flush()
        events, self._events = self._events, []
        return events

    def _add(self, kind: type, text: str) -> None:
        if not text:
            return
        if kind is not self._kind:
            self._flush()
            self._kind = kind
        self._pending.append(text)
        self._parts[kind].append(text)

    def _flush(self) -> None:
        if text := "".join(self._pending):
            index = [self._call.index] if self._kind is Arguments else []
            self._events.append(self._kind(*index, text))
        self._pending = []
