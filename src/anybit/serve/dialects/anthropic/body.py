"""Reads a request for a message."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from anybit.engine.decoding.schema import read_output
from anybit.engine.params import SamplingParams
from anybit.engine.replies.options import MAX_TOOLS, ChatOptions, Tool
from anybit.serve.bodies import Count, Items, Strict, at_most
from anybit.serve.dialects.agents import (
    AgentBody,
    File,
    History,
    Image,
    Part,
    check_built_in_tools,
    unpacked,
)
from anybit.serve.errors import ApiError
from anybit.serve.generation import Chat
from anybit.serve.settings import MAX_MESSAGES

# Claude Code opens its system prompt with a line that differs in every request. No prefix that
# held it could be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BY_TYPE = Field(discriminator="type")


class _Text(Strict):
    type: Literal["text"]
    text: str


class _Data(Strict):
    type: Literal["base64"]
    data: str


class _Image(Strict):
    type: Literal["image"]
    source: _Data


class _Source(Strict):
    type: str
    data: str = ""
    content: str | Items[Annotated[_Text | _Image, _BY_TYPE]] = ""


class _Citations(Strict):
    enabled: Literal[False] = False


class _Document(Strict):
    type: Literal["document"]
    source: _Source
    title: str = ""
    context: str = ""
    citations: _Citations = _Citations()


class _SearchResult(Strict):
    type: Literal["search_result"]
    title: str
    source: str
    content: Items[_Text]
    citations: _Citations = _Citations()


class _ToolReference(Strict):
    type: Literal["tool_reference"]
    tool_name: str


_Content = _Text | _Image | _Document | _SearchResult | _ToolReference


class _Thinking(Strict):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class _ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class _ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[_Content, _BY_TYPE]] = ""
    is_error: bool = False

    def parts(self) -> list[Part]:
        parts = list(_parts(self.content))
        says_so = parts and isinstance(parts[0], str) and "error" in parts[0][:20].lower()
        return ["Error:", *parts] if self.is_error and not says_so else parts


def _parts(content: str | Sequence[_Content]) -> Iterator[Part]:
    for block in [content] if isinstance(content, str) else content:
        match block:
            case str():
                yield block
            case _Text():
                yield block.text
            case _Image():
                yield Image(f"data:;base64,{block.source.data}")
            case _ToolReference():
                yield f"You can call {block.tool_name}."
            case _SearchResult():
                yield from (block.title, block.source, *_parts(block.content))
            case _Document() if block.source.type in ("text", "content"):
                yield from filter(None, (block.title, block.context))
                yield from _parts(block.source.data or block.source.content)
            case _:
                yield File("a PDF or a stored file")


class _Format(Strict):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None
    task_budget: None = None


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[_Content | _Thinking | _ToolUse | _ToolResult, _BY_TYPE]]
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _OutputConfig = _OutputConfig()

    def add_to(self, history: History, keeps_thinking: bool) -> None:
        if isinstance(self.content, str):
            return history.say(self.role, [self.content])
        # Results must follow their calls at once.
        for block in sorted(self.content, key=lambda each: each.type != "tool_result"):
            if isinstance(block, _Content):
                history.say(self.role, _parts([block]))
            elif self.role != ("user" if block.type == "tool_result" else "assistant"):
                raise ApiError(400, f"A {block.type} block cannot have the role {self.role}.")
            elif isinstance(block, _ToolResult):
                history.result(block.tool_use_id, block.parts())
            elif isinstance(block, _ToolUse):
                history.call(block.id, block.name, block.input)
            elif keeps_thinking:
                history.reason(block.thinking or unpacked(block.signature))


class _Tool(Strict):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] = Field(default=[])
    strict: bool = False

    def tool(self) -> Tool:
        if self.input_schema is None:
            raise ApiError(400, f"The tool {self.name[:80]!r} has no input_schema.", "tools")
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of its input: {examples}".lstrip()
        return Tool(self.name, description, self.input_schema, self.strict)


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def options(self) -> dict[str, Any]:
        return {
            "tool_choice": "required" if self.type in ("any", "tool") else self.type,
            "allowed_tools": [self.name] if self.type == "tool" else None,
            "parallel_calls": not (self.disable_parallel_tool_use or self.type == "tool"),
        }


class _ThinkingConfig(Strict):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None
    display: str = "summarized"


class _Keep(Strict):
    type: Literal["all", "thinking_turns"]
    value: Count = 1


class _Edit(Strict):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | _Keep = _Keep(type="thinking_turns")

    @property
    def kept_turns(self) -> int:
        return MAX_MESSAGES if self.keep == "all" or self.keep.type == "all" else self.keep.value


class _ContextManagement(Strict):
    edits: Items[_Edit] = Field(default=[])


class PromptBody(AgentBody):
    UNSUPPORTED: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("container", "mcp_servers", "compaction", "thread", "resumption", "response_format")
    )

    model: str | None = None
    system: str | Items[_Text] = ""
    messages: Annotated[Items[_Message], Field(min_length=1), at_most(MAX_MESSAGES)]
    tools: Annotated[Items[_Tool], at_most(MAX_TOOLS)] = Field(default=[])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # its name in the beta
    context_management: _ContextManagement = _ContextManagement()

    @property
    def effort(self) -> str:
        """As on Anthropic's server, a model reasons only if it is asked to."""
        configs = [self.output_config, *(each.output_config for each in self.messages)]
        asked = next((each.effort for each in reversed(configs) if each.effort), None)
        if self.thinking is None:
            return asked or "none"
        return (asked or "high") if self.thinking.type in ("enabled", "adaptive") else "none"

    def chat(self, sees: bool) -> Chat:
        tools = [each.tool() for each in self.tools if each.type == "custom"]
        built_in = (each.type for each in self.tools if each.type != "custom")
        check_built_in_tools(built_in, bool(tools))
        messages, effort = self._history(sees).messages(), self.effort
        format = self.output_config.format or self.output_format
        options = ChatOptions(
            tools=tools,
            **self.tool_choice.options(),
            output=read_output({"json_schema": format.json_schema}) if format else None,
            reasoning_effort=effort,
            reasoning_budget=self.thinking.budget_tokens
            if self.thinking and effort != "none"
            else None,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )
        return Chat(messages, options)

    def _history(self, sees: bool) -> History:
        history = History(sees)
        texts = [self.system] if isinstance(self.system, str) else [x.text for x in self.system]
        history.say("system", [_BILLING_LINE.sub("", each) for each in texts])
        roles = [each.role for each in self.messages]
        last_user = max((at for at, role in enumerate(roles) if role == "user"), default=0)
        edits, later_turns = self.context_management.edits, roles.count("assistant")
        kept_turns = min((each.kept_turns for each in edits), default=MAX_MESSAGES)
        for at, message in enumerate(self.messages):
            later_turns -= message.role == "assistant"
            if message.clear_at == "never" or at >= last_user:
                message.add_to(history, keeps_thinking=later_turns < kept_turns)
        return history


class MessagesBody(PromptBody):
    max_tokens: Count
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Items[str] = Field(default=[])
    stream: bool = False

    def sampling(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,
            stop=self.stop_sequences,
        )
