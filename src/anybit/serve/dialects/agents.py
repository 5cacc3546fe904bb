"""Reads what coding agents send, in either of their dialects."""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from anybit.serve.bodies import Body
from anybit.serve.errors import ApiError
from anybit.serve.exchange import Exchange

# Agents ask for their makers' models by default, and for side tasks such as titles.
_MAKERS_MODELS = re.compile(r"claude-|codex-|gpt-[5-9]")
# Tools that the maker's server would run, and that agents offer unasked.
_EXTRA_TOOLS = ("web_search", "web_fetch", "image_generation", "tool_search", "advisor")
_PACKED = "anybit:"
_MOST_PARTS = 2**16


class AgentBody(Body):
    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        """Each part is validated alone, which is slow, so they are counted first."""
        if data.count(b'"type"') > _MOST_PARTS:
            message = f"The body has over {_MOST_PARTS:,} parts and schemas. Shorten it."
            raise ApiError(400, message, code="context_length_exceeded")
        return super().parse(data)


async def choose_model(exchange: Exchange, asked: str | None) -> tuple[str, bool]:
    """Its name, and whether it sees. A server's only model stands in for an agent's own."""
    try:
        name = await exchange.model_name(asked)
    except ApiError as missing:
        if missing.status != 404 or not _MAKERS_MODELS.match(asked or ""):
            raise
        try:
            name = await exchange.model_name(None)
        except ApiError:
            raise missing from None
    return name, exchange.service.pool.catalog.listing(name).sees


def check_built_in_tools(kinds: Iterable[str], has_others: bool) -> None:
    """An agent's extras are left out. Alone, they are the point of the request, and a model
    without them would make up their results."""
    for kind in kinds:
        if not (has_others and kind.startswith(_EXTRA_TOOLS)):
            message = f"This server has no built-in tool {kind[:60]!r}. Offer it as a function."
            raise ApiError(400, message, "tools", "unsupported_parameter")


def packed(reasoning: str) -> str:
    """For the opaque field in which a client hands reasoning back. It is no secret."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpacked(opaque: str) -> str:
    """Empty for another server's."""
    if not opaque.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_PACKED), validate=True).decode()
    except ValueError as error:
        raise ApiError(400, "Earlier reasoning came back damaged. Send it unchanged.") from error


class Image(NamedTuple):
    url: str


class File(NamedTuple):
    """One that no model here can read, such as a PDF."""

    kind: str


Part = str | Image | File


@dataclass
class _Message:
    role: str
    parts: list[str | Image] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)

    def written(self) -> dict[str, Any]:
        texts = [each for each in self.parts if isinstance(each, str)]
        content: Any = ("\n\n" if self.role == "system" else "\n").join(texts)
        if len(texts) < len(self.parts):
            content = [
                {"type": "image", "url": each.url}
                if isinstance(each, Image)
                else {"type": "text", "text": each}
                for each in self.parts
            ]
        more = {"reasoning_content": "\n\n".join(self.reasoning), "tool_calls": self.calls}
        more = {key: value for key, value in more.items() if value}
        return {"role": self.role, "content": content, **self.fields, **more}


class History:
    """Gathers blocks or items into a chat. Neighbours with one role become one message."""

    def __init__(self, sees: bool) -> None:
        self._sees = sees
        self._messages: list[_Message] = []
        self._names: dict[str, str] = {}  # of the calls' tools
        self._shown_results: _Message | None = None

    def messages(self) -> list[dict[str, Any]]:
        return [each.written() for each in self._messages]

    def say(self, role: str, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, File):
                message = f"The model cannot read {part.kind}. Send its text, or images as data."
                raise ApiError(400, message)
            if part:
                self._last(role).parts.append(part)
            elif role == "user":
                self._last(role)

    def reason(self, text: str) -> None:
        if text:
            self._last("assistant").reasoning.append(text)

    def call(self, id: str, name: str, arguments: Any) -> None:
        self._names[id] = name
        function = {"name": name, "arguments": arguments}
        self._last("assistant").calls.append({"id": id, "type": "function", "function": function})

    def result(self, id: str, parts: Sequence[Part]) -> None:
        """Few templates take a tool's images, so the user shows them, after the last result."""
        fields = {"tool_call_id": id} | ({"name": self._names[id]} if id in self._names else {})
        result = _Message("tool", [self._as_text(each) for each in parts], fields=fields)
        is_showing = bool(self._messages) and self._messages[-1] is self._shown_results
        self._messages.insert(len(self._messages) - is_showing, result)
        if self._sees and (images := [each for each in parts if isinstance(each, Image)]):
            self.say("user", images)
            self._shown_results = self._messages[-1]

    def _as_text(self, part: Part) -> str:
        """A refusal would end the agent's session, since the result stays in its history."""
        if isinstance(part, File):
            return f"[The result holds {part.kind}, which you cannot read.]"
        if isinstance(part, Image):
            fate = "follows" if self._sees else "you cannot see"
            return f"[The result holds an image, which {fate}.]"
        return part

    def _last(self, role: str) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]
