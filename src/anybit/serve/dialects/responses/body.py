"""Reads a request for a response."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from anybit.engine.decoding.schema import read_output
from anybit.engine.replies.options import ChatOptions
from anybit.serve.bodies import Count, Items, Strict, at_most
from anybit.serve.dialects.agents import AgentBody, History
from anybit.serve.dialects.openai import SamplingBody
from anybit.serve.dialects.responses.items import (
    FoundTools,
    InputItems,
    Item,
    Message,
    MoreTools,
    Reference,
)
from anybit.serve.dialects.responses.tools import Toolbox, ToolChoice, ToolEntries
from anybit.serve.errors import unsupported
from anybit.serve.generation import Chat
from anybit.serve.settings import MAX_MESSAGES

_VERBOSITIES = {"low": "Keep your answers short.", "medium": "", "high": "Answer in full detail."}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "reasoning", "store", "temperature", "text", "top_p"),
}


class _Reasoning(Strict):
    effort: str | None = None
    summary: str | None = None
    mode: Literal["standard"] | None = None


class _TextConfig(Strict):
    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: Literal["low", "medium", "high"] = "medium"


class ResponsesBody(SamplingBody, AgentBody):
    UNSUPPORTED: ClassVar[dict[str, Any]] = SamplingBody.UNSUPPORTED | {
        "n": 1,
        "skip_special_tokens": True,
        **dict.fromkeys(("background", "conversation", "prompt", "context_management")),
        **dict.fromkeys(("moderation", "top_logprobs")),
        **dict.fromkeys(("previous_input_messages", "continue_final_message", "chat_template")),
        # A chat's fields, which have other names here.
        "max_completion_tokens": None,
        "thinking_token_budget": -1,  # since 0 is a budget
        **dict.fromkeys(("messages", "max_tokens", "response_format", "reasoning_effort")),
    }

    input: Annotated[str | InputItems, at_most(MAX_MESSAGES)] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: ToolEntries = Field(default=[])
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _TextConfig = _TextConfig()
    include: Items[str] = Field(default=[])
    metadata: Annotated[dict[str, str], at_most(64)] = Field(default={})
    chat_template_kwargs: Annotated[dict[str, Any], at_most(64)] = Field(default={})

    def items(self) -> Sequence[Item]:
        if isinstance(self.input, str):
            return [Message(type="message", role="user", content=self.input)]
        return self.input

    def toolbox(self, items: Sequence[Item]) -> Toolbox:
        more = [
            tool
            for each in items
            if isinstance(each, MoreTools | FoundTools)
            for tool in each.tools
        ]
        return Toolbox([*self.tools, *more])

    def chat(self, items: Sequence[Item], tools: Toolbox, sees: bool) -> Chat:
        """`items` are those of the whole conversation."""
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "For logprobs, use /v1/chat/completions.")
        history = History(sees)
        history.say("system", [self.instructions or "", _VERBOSITIES[self.text.verbosity]])
        for item in items:
            if not isinstance(item, MoreTools | Reference):
                item.add_to(history)
        options = ChatOptions(
            **tools.options(self.tool_choice, self.parallel_tool_calls),
            output=read_output({**(self.model_extra or {}), "response_format": self.text.format}),
            reasoning_effort=self.reasoning.effort,
            template_variables=self.chat_template_kwargs,
        )
        return Chat(history.messages(), options)

    def echo(self) -> dict[str, Any]:
        """What a response repeats of its request."""
        choice = self.tool_choice
        return self.model_dump(include=_ECHOED) | {
            "tools": [
                each.model_dump(exclude_unset=True) for each in self.tools if each.is_clients
            ],
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
            "background": False,
            "truncation": "disabled",
        }
