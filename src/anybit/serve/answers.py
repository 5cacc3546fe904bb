"""Turns a request's body into engine requests, and their output into OpenAI's choices."""

import json
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from anybit.engine.engine import Engine
from anybit.engine.scheduling.request import Request
from anybit.errors import InputError
from anybit.serve import tools
from anybit.serve.bodies import Body, ChatBody, CompletionBody
from anybit.serve.errors import ApiError
from anybit.serve.reader import END_THINK, THINK, AnswerReader
from anybit.serve.settings import MAX_LOGPROBS
from anybit.serve.strict import LazyConstraint, strict_schema

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs to the end of the context
_LEAST_LOGPROB = -9999.0  # JSON has no infinity

Logprobs = list[tuple[int, dict[int, float]]]  # each token, with the likeliest


class Choice:
    """Reads one request, as far as the engine has got."""

    def __init__(self, request: Request, index: int) -> None:
        self.request, self.index = request, index
        self.is_finished = False
        self._pieces = self._tokens = 0

    @property
    def untaken_logprobs(self) -> int:
        return len(self.request.logprobs) - self._tokens

    def take(self) -> dict[str, Any] | None:
        """What is new since the last call, as a streamed choice."""
        request, reason = self.request, self.request.finish_reason  # before the text: it comes last
        pieces, likeliest = request.pieces[self._pieces :], request.logprobs[self._tokens :]
        if self.is_finished or not (pieces or reason):
            return None
        first = request.prompt_length + self._tokens
        tokens = request.sequence.tokens[first : first + len(likeliest)]
        self._pieces, self._tokens = self._pieces + len(pieces), self._tokens + len(tokens)
        self.is_finished = bool(reason)
        fields = self._fields("".join(pieces), list(zip(tokens, likeliest, strict=True)), reason)
        return fields and {"index": self.index, "finish_reason": reason, **fields}

    def whole(self) -> dict[str, Any]:
        return self.take() or {}

    def _fields(self, text: str, logprobs: Logprobs, reason: str | None) -> dict[str, Any] | None:
        raise NotImplementedError


class _TextChoice(Choice):
    def __init__(
        self,
        request: Request,
        index: int,
        echo: str,
        top: int | None,
        spell: Callable[[int], bytes],
    ) -> None:
        super().__init__(request, index)
        self._echo, self._top, self._spell, self._offset = echo, top, spell, 0

    def _fields(self, text: str, logprobs: Logprobs, reason: str | None) -> dict[str, Any]:
        text, self._echo = self._echo + text, ""
        if self._top is None:
            return {"text": text, "logprobs": None}
        words, offsets = [_word(self._spell(token)) for token, _ in logprobs], []
        for token, _ in logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._spell(token))  # characters
        table = {
            "tokens": words,
            "token_logprobs": [max(own[token], _LEAST_LOGPROB) for token, own in logprobs],
            "top_logprobs": [
                {
                    _word(self._spell(token)): max(value, _LEAST_LOGPROB)
                    for token, value in own.items()
                }
                for _, own in logprobs
            ],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": table}


class _ChatChoice(Choice):
    def __init__(
        self,
        request: Request,
        index: int,
        reader: AnswerReader,
        top: int | None,
        spell: Callable[[int], bytes],
    ) -> None:
        super().__init__(request, index)
        self._reader, self._top, self._spell = reader, top, spell
        self._opening = {"role": "assistant"}

    def whole(self) -> dict[str, Any]:
        choice = super().whole()
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        return choice | {"message": {"content": None if self._reader.made_calls else ""} | message}

    def _fields(self, text: str, logprobs: Logprobs, reason: str | None) -> dict[str, Any] | None:
        delta = self._reader.read(text, is_last=bool(reason))
        if not (delta or logprobs or reason):
            return None
        fields: dict[str, Any] = {"delta": self._opening | delta, "logprobs": None}
        self._opening = {}
        if self._reader.made_calls and reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if self._top is not None:
            fields["logprobs"] = {
                "content": [
                    self._entry(token, own[token])
                    | {
                        "top_logprobs": [
                            self._entry(*each) for each in list(own.items())[: self._top]
                        ]
                    }
                    for token, own in logprobs
                ]
            }
        return fields

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._spell(token)
        return {
            "token": _word(spelling),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(spelling),
        }


def _word(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:  # part of a character, written as OpenAI does
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


@dataclass(frozen=True)
class Answer:
    body: Body
    choices: list[Choice]
    prompt_tokens: int
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def envelope(self, choices: Iterable[dict[str, Any]], with_usage: bool) -> dict[str, Any]:
        is_chat = isinstance(self.body, ChatBody)
        kind = "chat.completion" + ".chunk" * self.body.stream if is_chat else "text_completion"
        made = sum(each.request.generated for each in self.choices)
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": made,
            "total_tokens": self.prompt_tokens + made,
        }
        return {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{self.key}",
            "object": kind,
            "created": self.created,
            "model": self.body.model,
            "choices": list(choices),
            "usage": usage if with_usage else None,
        }


class Answers:
    """For the model or one adapter. Its methods tokenize and compile, so they belong off the event
    loop."""

    def __init__(self, engine: Engine, adapter: str | None, tool_format: str | None) -> None:
        self._adapter, self._inputs = adapter, engine.inputs(adapter)
        self._tokenizer = self._inputs.tokenizer
        if self._tokenizer.backend is None:
            raise InputError("This model has no tokenizer, so it cannot be served. Add its own.")
        self._vocabulary = self._inputs.grammars.vocabulary
        templates = self._tokenizer.chat_templates
        template = templates.get("tool_use") or templates.get("default", "")
        self._tools = tools.FORMATS[tool_format] if tool_format else tools.format_of(template)
        self._shows_tools = "tools" in template
        self._may_think = (
            END_THINK in template or self._tokenizer.backend.token_to_id(END_THINK) is not None
        )

    def complete(self, body: CompletionBody) -> Answer:
        prompts, asked = body.prompts(), body.max_tokens or _COMPLETION_TOKENS
        limit = self._token_limit(asked, len(prompts) * body.n, body.logprobs)
        params = body.sampling(limit, body.logprobs, body.json_schema, self._adapter)
        choices: list[Choice] = []
        for prompt in prompts:
            requests = self._inputs.requests(prompt, params)
            echo = (
                ""
                if not body.echo
                else prompt
                if isinstance(prompt, str)
                else self._tokenizer.decode(prompt)
            )
            for request in requests:
                choices.append(_TextChoice(request, len(choices), echo, body.logprobs, self._spell))
        return Answer(body, choices, sum(each.request.prompt_length for each in choices[:: body.n]))

    def chat(self, body: ChatBody) -> Answer:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        tool_format, schema = self._tool_use(body)
        offered, messages = body.offered_tools() if tool_format else None, body.conversation()
        self._inputs.check_length(len(json.dumps([messages, offered], ensure_ascii=False)))
        variables: dict[str, Any] = {
            "tools": offered,
            **{str(k): v for k, v in body.chat_template_kwargs.items()},
        }
        ids = self._tokenizer.encode_chat(messages, **variables)
        may_think = self._may_think and schema is None  # a schema holds from the first token
        shown = [THINK, END_THINK] * may_think + [
            *(tool_format.markers + tool_format.other_tokens if tool_format else ())
        ]
        cue = self._tokenizer.decoder(shown)(ids[-8:])
        top = body.top_logprobs if body.logprobs else None
        limit = self._token_limit(body.max_completion_tokens or body.max_tokens, body.n, top)
        choices: list[Choice] = []
        params = body.sampling(limit, top, schema, self._adapter)
        is_thinking, constraint = may_think and cue.rstrip().endswith(THINK), None
        if tool_format and schema is None and any(each.function.strict for each in body.tools):
            call = self._inputs.grammars.compile(
                strict_schema(each.function for each in body.tools)
            )
            encode = self._vocabulary.tokenize_bytes
            constraint = LazyConstraint(
                call, tool_format, self._spell, encode, may_think, is_thinking
            )
        for request in self._inputs.requests(ids, params, shown, constraint):
            reader = AnswerReader(
                may_think=may_think,
                is_thinking=is_thinking,
                tools=tool_format,
                names={each.function.name for each in body.tools},
                max_calls=None if body.parallel_tool_calls else 1,
            )
            choices.append(_ChatChoice(request, len(choices), reader, top, self._spell))
        return Answer(body, choices, len(ids))

    def _token_limit(self, asked: int | None, choices: int, top: int | None) -> int:
        """Logprobs are held until they are sent, so an answer may have only so many."""
        limit = self._inputs.config.max_seq_len or 1
        limit = min(asked or limit, limit)
        most = limit if top is None else MAX_LOGPROBS // (choices * (top + 1))
        if asked and limit > most:
            message = f"With that many logprobs, max_tokens may be at most {most:,}. Lower either."
            raise ApiError(400, message, "max_tokens")
        return min(limit, most)

    def _tool_use(self, body: ChatBody) -> tuple[tools.ToolFormat | None, dict[str, Any] | None]:
        """How calls will be written, if any may be, and the schema that holds the answer."""
        required = body.required_functions()
        if not body.tools or body.tool_choice == "none":
            return None, body.json_schema
        if not self._shows_tools:
            raise ApiError(
                400, "This model's chat template takes no tools. Leave them out.", "tools"
            )
        if required:
            return tools.FORCED, tools.call_schema(required)
        if self._tools is None:
            raise ApiError(
                400,
                "How this model writes calls is unknown. "
                "Use tool_choice 'required', or start the server with --tool-format.",
                "tools",
            )
        if body.json_schema is not None:
            raise ApiError(
                400,
                "response_format would rule out calls. Drop it, or set tool_choice.",
                "response_format",
            )
        return self._tools, None

    def _spell(self, token: int) -> bytes:
        if self._vocabulary.is_special_token(token):
            return str(self._tokenizer.backend.id_to_token(token) or "").encode()
        return bytes(self._vocabulary.decode_bytes([token]))
