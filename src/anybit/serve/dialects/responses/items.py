"""The items of a conversation, as a client sends them and as they are stored."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from anybit.serve.bodies import Items, Strict
from anybit.serve.dialects.agents import File, History, Image, Part, unpacked
from anybit.serve.dialects.responses.tools import SEARCH, ToolEntries, function_name


class _Text(Strict):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Refusal(Strict):
    type: Literal["refusal"]
    refusal: str


class _Attachment(Strict):
    type: Literal["input_image", "input_file"]
    image_url: str | None = None


_Part = _Text | _Refusal | _Attachment
_Content = str | Items[Annotated[_Part, Field(discriminator="type")]]


def _parts(content: str | Sequence[_Part]) -> Iterator[Part]:
    for part in [content] if isinstance(content, str) else content:
        if isinstance(part, _Attachment):
            yield Image(part.image_url) if part.image_url else File("a file")
        elif isinstance(part, _Refusal):
            yield part.refusal
        else:
            yield part if isinstance(part, str) else part.text


class Message(Strict):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content

    def add_to(self, history: History) -> None:
        history.say("system" if self.role == "developer" else self.role, _parts(self.content))


class _Reasoning(Strict):
    type: Literal["reasoning"]
    content: Items[_Text] = Field(default=[])
    summary: Items[_Text] = Field(default=[])
    encrypted_content: str = ""

    def add_to(self, history: History) -> None:
        texts = [each.text for each in self.content or self.summary]
        history.reason(unpacked(self.encrypted_content) or "\n\n".join(texts))


class _FunctionCall(Strict):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def add_to(self, history: History) -> None:
        history.call(self.call_id, function_name(self.name, self.namespace), self.arguments)


class _CustomCall(Strict):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def add_to(self, history: History) -> None:
        history.call(self.call_id, function_name(self.name, self.namespace), {"input": self.input})


class _Output(Strict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content

    def add_to(self, history: History) -> None:
        history.result(self.call_id, list(_parts(self.output)))


class _Task(Strict):
    type: Literal["encrypted_content"]
    encrypted_content: str  # as the model wrote it, since this server encrypts nothing


class _AgentMessage(Strict):
    """From one of Codex's agents to another."""

    type: Literal["agent_message"]
    content: Items[Annotated[_Part | _Task, Field(discriminator="type")]]

    def add_to(self, history: History) -> None:
        for part in self.content:
            history.say(
                "user", _parts(part.encrypted_content if isinstance(part, _Task) else [part])
            )


class _SearchCall(Strict):
    type: Literal["tool_search_call"]
    call_id: str
    arguments: Any = None

    def add_to(self, history: History) -> None:
        history.call(self.call_id, SEARCH, self.arguments)


class FoundTools(Strict):
    type: Literal["tool_search_output"]
    call_id: str
    tools: ToolEntries

    def add_to(self, history: History) -> None:
        names = [each.name for each in self.tools if each.tools is None]
        names += [function_name(x.name, each.name) for each in self.tools for x in each.tools or ()]
        history.result(self.call_id, [f"Found: {', '.join(names) or 'none'}."])


class MoreTools(Strict):
    type: Literal["additional_tools"]
    tools: ToolEntries


class Reference(Strict):
    """To an item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """Messages and references may leave it out."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


_Call = _FunctionCall | _CustomCall | _SearchCall
Item = Message | _AgentMessage | _Reasoning | _Call | _Output | FoundTools | MoreTools | Reference
InputItems = Items[Annotated[Item, Field(discriminator="type"), BeforeValidator(_with_type)]]
