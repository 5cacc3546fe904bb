"""Turns a `Generation` into the engine's requests, and their output into `Update`s."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from anybit.engine.inputs import InputProcessor, PromptTooLongError
from anybit.engine.params import SamplingParams
from anybit.engine.replies.chats import Chats, Turn
from anybit.engine.replies.events import Event, Reply, Text
from anybit.engine.replies.reader import Reader
from anybit.engine.scheduling.request import Request
from anybit.errors import InputError
from anybit.serve import settings as limits
from anybit.serve.errors import ApiError
from anybit.serve.generation import Chat, Echo, End, Generation, Prompts, Token, Update, Usage
from anybit.serve.settings import Settings

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Answers:
    """For a model or one adapter. Its methods tokenize and compile, so they belong off the event
    loop."""

    def __init__(self, inputs: InputProcessor, settings: Settings) -> None:
        if inputs.tokenizer.backend is None:
            raise InputError("This model has no tokenizer, so it cannot be served. Add its own.")
        self.inputs = inputs
        self._chats = Chats(inputs, settings.tool_format, settings.chat_template)
        most = limits.MAX_COUNTED_TOKENS
        roomy = replace(inputs, config=replace(inputs.config, max_seq_len=most, max_input_len=most))
        self._long_chats = Chats(roomy, settings.tool_format, settings.chat_template)
        self._vocabulary = inputs.grammars.vocabulary

    def prepare(self, generation: Generation) -> "Answer":
        source, params = generation.source, generation.params
        if isinstance(source, Prompts):
            return self._continue(source, params)
        turn = self.turn(source)
        requests = turn.requests(self._limited(params, params.n))
        choices = [Choice(self, at, each, turn.reader()) for at, each in enumerate(requests)]
        return Answer(choices, params.n)

    def turn(self, chat: Chat) -> Turn:
        self.inputs.check_message_count(len(chat.messages))
        return self._chats.prepare(chat.messages, chat.options)

    def long_prompt_ids(self, chat: Chat) -> list[int]:
        """Of a chat that is past the context."""
        try:
            return self._long_chats.prepare(chat.messages, chat.options).ids
        except PromptTooLongError as error:
            raise PromptTooLongError(
                f"The chat is past the context and has over {limits.MAX_COUNTED_TOKENS:,} tokens, "
                "which are too many to count. Shorten it."
            ) from error

    def token(self, id: int, logprob: float | None = None) -> Token:
        logprob = logprob and max(logprob, _LEAST_LOGPROB)
        if self._vocabulary.is_special_token(id):
            name = str(self.inputs.tokenizer.backend.id_to_token(id) or "")
            return Token(id, name.encode(), True, logprob)
        return Token(id, bytes(self._vocabulary.decode_bytes([id])), False, logprob)

    def _continue(self, source: Prompts, params: SamplingParams) -> "Answer":
        inputs, count = self.inputs, len(source.prompts) * params.n
        if count > limits.MAX_CHOICES:
            raise ApiError(400, f"Prompts times n must be at most {limits.MAX_CHOICES}.", "n")
        prompts = [self._ids(each, source.add_special_tokens) for each in source.prompts]
        echoed = sum(map(len, prompts)) * params.n if source.echo else 0
        params = self._limited(params, count, echoed)
        constraint = inputs.grammars.compile(source.output) if source.output else None
        choices: list[Choice] = []
        for given, ids in zip(source.prompts, prompts, strict=True):
            echo = None
            if source.echo:
                echo = given if isinstance(given, str) else inputs.tokenizer.decode(ids)
            for request in inputs.requests(ids, params, constraint=constraint):
                choices.append(Choice(self, len(choices), request, _PlainReader(), echo))
        return Answer(choices, params.n)

    def _ids(self, prompt: str | list[int], add_special_tokens: bool) -> list[int]:
        ids = self.inputs.token_ids(prompt)  # which refuses a long text cheaply
        if add_special_tokens or not isinstance(prompt, str):
            return ids
        return self.inputs.tokenizer.encode(prompt, add_special_tokens=False)

    def _limited(self, params: SamplingParams, choices: int, echoed: int = 0) -> SamplingParams:
        """Logprobs are held until they are sent, so an answer may have only so many."""
        asked, context = params.max_tokens, self.inputs.config.max_seq_len or 1
        limit = context if asked is None else min(asked, context)
        if params.logprobs is None:
            return replace(params, max_tokens=limit)
        most = (limits.MAX_LOGPROBS // (params.logprobs + 1) - echoed) // choices
        if most < 0:
            message = "The prompts are too long to echo with that many logprobs. Send fewer."
            raise ApiError(400, message, "prompt")
        if asked and limit > most:
            message = f"With that many logprobs, max_tokens may be at most {most:,}. Lower either."
            raise ApiError(400, message, "max_tokens")
        return replace(params, max_tokens=min(limit, most))


class _PlainReader:
    """A plain prompt's answer is all text."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def read(self, piece: str, is_last: bool) -> list[Event]:
        self._pieces.append(piece)
        return [Text(piece)] if piece else []

    @property
    def reply(self) -> Reply:
        return Reply("", "".join(self._pieces), [])


class Choice:
    """Reads one request, as far as the engine has got."""

    def __init__(
        self,
        answers: Answers,
        index: int,
        request: Request,
        reader: Reader,
        echo: str | None = None,
    ) -> None:
        self.request = request
        self.is_finished = False
        self.reasoning_tokens = 0
        self._answers, self._index, self._reader, self._echo = answers, index, reader, echo
        self._pieces = self._tokens = 0

    @property
    def untaken_logprobs(self) -> int:
        echoed = 0 if self._echo is None else self.request.prompt_length
        return echoed + len(self.request.logprobs) - self._tokens

    def take(self) -> Update | None:
        """What is new since the last call."""
        request, reason = self.request, self.request.finish_reason  # before the text: it comes last
        pieces, tables = request.pieces[self._pieces :], request.logprobs[self._tokens :]
        if self.is_finished or reason == "error" or not (pieces or reason):
            return None
        tokens = self._scored(request.prompt_length + self._tokens, tables)
        self._pieces, self._tokens = self._pieces + len(pieces), self._tokens + len(tokens)
        events = self._reader.read("".join(pieces), bool(reason))
        echo, self._echo = self._echo, None
        if not (events or tokens or reason):
            return None
        return Update(
            self._index,
            events,
            tokens,
            None if echo is None else Echo(echo, self._scored(0, request.prompt_logprobs)),
            self._end() if reason else None,
        )

    def _end(self) -> End:
        request, reply = self.request, self._reader.reply
        self.is_finished = True
        if reply.reasoning:
            ids = self._answers.inputs.tokenizer.encode(reply.reasoning, add_special_tokens=False)
            self.reasoning_tokens = min(len(ids), request.generated)
        reason: Literal["stop", "length", "tool_calls"] = "tool_calls" if reply.calls else "stop"
        return End(
            reason if request.finish_reason == "stop" else "length", request.stop_string, reply
        )

    def _scored(self, start: int, tables: Sequence[Mapping[int, float] | None]) -> list[Token]:
        token, scored = self._answers.token, []
        ids = self.request.sequence.tokens[start : start + len(tables)]
        for id, table in zip(ids, tables, strict=True):
            likeliest = {each: token(each, logprob) for each, logprob in (table or {}).items()}
            own = likeliest.get(id) or token(id)
            scored.append(own._replace(likeliest=list(likeliest.values())))
        return scored


@dataclass(frozen=True)
class Answer:
    choices: list[Choice]
    n: int  # neighbouring choices share a prompt, which counts once

    @property
    def requests(self) -> list[Request]:
        return [each.request for each in self.choices]

    @property
    def usage(self) -> Usage:
        requests = self.requests
        return Usage(
            sum(each.prompt_length for each in requests[:: self.n]),
            sum(each.cached_tokens for each in requests[:: self.n]),
            sum(each.generated for each in requests),
            sum(each.reasoning_tokens for each in self.choices),
        )

    def take(self) -> list[Update]:
        return [update for each in self.choices if (update := each.take())]
