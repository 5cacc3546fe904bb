"""What every dialect asks for, and what it gets back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from anybit.engine.decoding.schema import Output
from anybit.engine.inputs import PromptTooLongError
from anybit.engine.params import SamplingParams
from anybit.engine.replies.events import Event, Reply
from anybit.engine.replies.options import ChatOptions
from anybit.engine.text.image_parts import take_images
from anybit.serve import settings as limits
from anybit.serve.errors import ApiError


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Any]  # in any shape of docs/chats.md
    options: ChatOptions = field(default_factory=ChatOptions)

    def checked_images(self) -> list[Any]:
        """Its images, if the rest is within the limits. A template is far slower than this."""
        if len(self.messages) > limits.MAX_MESSAGES:
            raise _too_long(f"{limits.MAX_MESSAGES:,} messages")
        messages, images = take_images(self.messages)
        tools = [[each.description, each.parameters] for each in self.options.tools]
        characters = _characters(tools, limits.MAX_TOOL_VALUES, "values in its tools")
        rest = [*messages, dict(self.options.template_variables)]
        if characters + _characters(rest, limits.MAX_CHAT_VALUES, "values") > limits.MAX_BODY_BYTES:
            raise _too_long(f"{limits.MAX_BODY_BYTES:,} characters")
        return images


def _characters(level: list[Any], most_values: int, noun: str) -> int:
    """Of all the texts and keys in this JSON."""
    values = characters = 0
    while level:
        keys = (key for each in level if isinstance(each, dict) for key in each)
        characters += sum(len(each) for each in (*level, *keys) if isinstance(each, str))
        holders = (each for each in level if isinstance(each, dict | list))
        inner = [each.values() if isinstance(each, dict) else each for each in holders]
        if (values := values + sum(map(len, inner))) > most_values:
            raise _too_long(f"{most_values:,} {noun}")
        level = [each for own in inner for each in own]
    return characters


def _too_long(size: str) -> PromptTooLongError:
    return PromptTooLongError(f"The chat has over {size}, which is too many. Shorten it.")


@dataclass(frozen=True)
class Prompts:
    """Texts or token ids to continue, with no template."""

    prompts: Sequence[str | list[int]]
    output: Output | None = None
    echo: bool = False
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Generation:
    """Without `max_tokens`, it may run to the end of the context."""

    model: str  # or an adapter
    source: Chat | Prompts
    params: SamplingParams = field(default_factory=SamplingParams)


class Token(NamedTuple):
    id: int
    spelling: bytes
    is_special: bool
    logprob: float | None  # a prompt's first token has none
    likeliest: Sequence["Token"] = ()  # best first, and then itself if it is not among them


class Echo(NamedTuple):
    text: str
    tokens: Sequence[Token]  # if logprobs were asked for


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int = 0  # among the prompt's
    generated_tokens: int = 0
    reasoning_tokens: int = 0  # among the generated, and counted when a choice ends


class End(NamedTuple):
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None  # that ended it
    reply: Reply  # the whole of it


@dataclass(frozen=True)
class Update:
    """What is new in one choice."""

    choice: int
    events: Sequence[Event]
    tokens: Sequence[Token] = ()  # if logprobs were asked for
    echo: Echo | None = None  # in the first
    end: End | None = None  # in the last


class Writer(Protocol):
    """Writes one answer in a dialect. Each `usage` is that of all choices, so far.

    A stream is `opening`, any number of `update`s, and then `closing` or `failure`, all of which
    give what `server_event` makes. An answer that is not streamed is one call of `whole`.
    """

    def whole(self, updates: Sequence[Update], usage: Usage) -> Any:
        """The JSON body, from one update for each choice."""

    def opening(self, usage: Usage) -> Iterable[bytes]:
        """Before the engine has begun, so only the prompt's length is known."""

    def update(self, update: Update, usage: Usage) -> Iterable[bytes]: ...

    def closing(self, usage: Usage) -> Iterable[bytes]: ...

    def failure(self, error: ApiError) -> Iterable[bytes]: ...

    def keep_alive(self) -> bytes:
        """Sent into a long silence, as behind a long prompt, so that nothing times out."""
        return b": keep-alive\n\n"
