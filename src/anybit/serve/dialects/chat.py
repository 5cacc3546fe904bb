"""OpenAI's /v1/chat/completions."""

import asyncio
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from anybit.engine.replies.events import Arguments, CallStart, Reasoning, Text
from anybit.engine.replies.options import MAX_TOOLS, ChatOptions, Tool
from anybit.serve.bodies import Count, Items, Strict, at_most
from anybit.serve.dialects.openai import ChoicesWriter, SamplingBody, TopCount, choices_error
from anybit.serve.errors import ApiError
from anybit.serve.exchange import Endpoint, Exchange
from anybit.serve.generation import Chat, Generation, Token, Update


class _Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(Strict):
    type: Literal["function"]
    function: _Function


_Tools = Annotated[Items[_Tool], at_most(MAX_TOOLS)]


class _Allowed(Strict):
    mode: Literal["auto", "required"]
    tools: _Tools


class _ToolChoice(Strict):
    type: Literal["function", "allowed_tools"]
    function: _Function | None = None
    allowed_tools: _Allowed | None = None


class ChatBody(SamplingBody):
    UNSUPPORTED: ClassVar[dict[str, Any]] = SamplingBody.UNSUPPORTED | {
        "verbosity": "medium",
        "skip_special_tokens": True,
        **dict.fromkeys(("audio", "function_call", "functions", "web_search_options")),
        **dict.fromkeys(("moderation", "echo", "add_special_tokens", "chat_template", "documents")),
    }

    messages: Annotated[Items[Any], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: _Tools = Field(default=[])
    tool_choice: str | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: Annotated[dict[str, Any], at_most(64)] = Field(default={})
    modalities: Items[Literal["text"]] = Field(default=[])

    def chat(self) -> Chat:
        options: dict[str, Any] = {
            "tools": [Tool(**dict(each.function)) for each in self.tools],
            "parallel_calls": self.parallel_tool_calls,
            "output": self.output(),
            "reasoning_effort": self.reasoning_effort,
            "reasoning_budget": self.thinking_token_budget,
            "continue_final_message": self.continue_final_message,
            "add_generation_prompt": self.add_generation_prompt,
            "template_variables": self.chat_template_kwargs,
        }
        return Chat(self.messages, ChatOptions(**options | self._tool_choice()))

    def _tool_choice(self) -> dict[str, Any]:
        if isinstance(choice := self.tool_choice, str):
            return {"tool_choice": choice}
        if choice.type == "function" and choice.function:
            names = [choice.function.name]
            return {"tool_choice": "required", "allowed_tools": names, "parallel_calls": False}
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            names = [each.function.name for each in allowed.tools]
            return {"tool_choice": allowed.mode, "allowed_tools": names}
        raise ApiError(400, f"tool_choice lacks its field {choice.type!r}.", "tool_choice")


class _ChatWriter(ChoicesWriter):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body, model)
        self._top = body.top_logprobs if body.logprobs else None
        self._shows_reasoning = body.include_reasoning
        self._opened: set[int] = set()

    def whole_choice(self, update: Update) -> dict[str, Any]:
        assert update.end
        reply = update.end.reply
        message = reply.message() | ({"content": None} if reply.calls and not reply.text else {})
        if not self._shows_reasoning:
            message.pop("reasoning_content", None)
        return {"message": message, "logprobs": self._logprobs(update)}

    def streamed_choice(self, update: Update) -> dict[str, Any] | None:
        delta = self._delta(update)
        if not (delta or update.tokens or update.end):
            return None
        if update.choice not in self._opened:
            self._opened.add(update.choice)
            delta = {"role": "assistant"} | delta
        return {"delta": delta, "logprobs": self._logprobs(update)}

    def _delta(self, update: Update) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        for event in update.events:
            match event:
                case Text():
                    delta["content"] = delta.get("content", "") + event.text
                case Reasoning() if self._shows_reasoning:
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + event.text
                case CallStart():
                    function = {"name": event.name, "arguments": ""}
                    calls[event.index] = {"id": event.id, "type": "function", "function": function}
                case Arguments():
                    call = calls.setdefault(event.index, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += event.text
        if calls:
            delta["tool_calls"] = [{"index": index} | call for index, call in calls.items()]
        return delta

    def _logprobs(self, update: Update) -> dict[str, Any] | None:
        if self._top is None:
            return None
        return {
            "content": [
                self._entry(each)
                | {"top_logprobs": list(map(self._entry, each.likeliest[: self._top]))}
                for each in update.tokens
            ]
        }

    def _entry(self, token: Token) -> dict[str, Any]:
        return {"token": self.word(token), "logprob": token.logprob, "bytes": list(token.spelling)}


async def _chat(exchange: Exchange) -> Response:
    body = await exchange.body(ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    model = await exchange.model_name(body.model)

    def read() -> Generation:
        params = body.sampling(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        return Generation(model, body.chat(), params)

    generation = await asyncio.to_thread(read)  # checking large schemas takes a while
    return await exchange.generate(generation, _ChatWriter(body, model), body.stream)


def endpoints() -> list[Endpoint]:
    return [Endpoint("POST", "/v1/chat/completions", _chat, choices_error, takes_images=True)]
