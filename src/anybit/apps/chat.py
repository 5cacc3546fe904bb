"""A conversation with a model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anybit.engine.engine import Engine
from anybit.engine.params import SamplingParams
from anybit.engine.replies.chats import Chats, Turn
from anybit.engine.replies.events import Event
from anybit.engine.replies.reader import Expected, Reader, ReplyReader
from anybit.engine.replies.syntaxes import SYNTAXES
from anybit.engine.scheduling.request import Request
from anybit.errors import AnybitError, InputError, UnsupportedModelError

_MAX_TOKENS = 512
_MAX_TOKENS_WITH_REASONING = 8192  # or it would be cut off before its answer began


@dataclass(frozen=True, kw_only=True)
class Outcome:
    is_whole: bool  # the model ended its answer by itself
    prompt_tokens: int
    cached_tokens: int  # of the prompt
    prompt_seconds: float  # until the first token
    answer_tokens: int
    answer_seconds: float  # for those after the first


class Chat:
    """A model without a chat template continues each message by itself."""

    def __init__(self, engine: Engine, params: SamplingParams, system: str | None = None) -> None:
        self._engine, self._params = engine, params
        self._chats = Chats(inputs := engine.inputs(params.adapter))
        self._has_template = "default" in inputs.tokenizer.chat_templates
        if system is not None and not self._has_template:
            raise InputError("This model has no chat template, so it takes no system message.")
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        """Forgets all but the system message."""
        self.messages: list[dict[str, Any]] = list(self._opening)

    def reply(
        self, message: str, on_event: Callable[[Event], object], images: Sequence[Any] = ()
    ) -> Outcome:
        """An answer that is interrupted stays in the chat as far as it got."""
        parts = [{"type": "image", "image": each} for each in images]
        content = [*parts, {"type": "text", "text": message}] if parts else message
        messages = [*self.messages, {"role": "user", "content": content}]
        if self._has_template or parts:
            turn = self._turn(messages if self._has_template else messages[-1:])
            (request,) = turn.requests(self._limited(may_reason=bool(turn.expected.thinking)))
            reader = turn.reader()
        else:
            inputs = self._engine.inputs(self._params.adapter)
            (request,) = inputs.requests(message, self._limited(may_reason=False))
            reader = ReplyReader(Expected(syntax=SYNTAXES["hermes"]))
        try:
            return self._run(request, reader, on_event)
        finally:
            if reader.reply.text or request.finish_reason in ("stop", "length"):
                self.messages = [*messages, reader.reply.message()]

    def _turn(self, messages: list[dict[str, Any]]) -> Turn:
        try:
            return self._chats.prepare(messages, opens_paths=True)
        except UnsupportedModelError:  # the eager route may show it images that the graph cannot
            self._engine.encode(messages, self._params.adapter)
        self._chats = Chats(self._engine.inputs(self._params.adapter))
        return self._chats.prepare(messages, opens_paths=True)

    def _limited(self, may_reason: bool) -> SamplingParams:
        default = _MAX_TOKENS_WITH_REASONING if may_reason else _MAX_TOKENS
        return replace(self._params, max_tokens=self._params.max_tokens or default)

    def _run(
        self, request: Request, reader: Reader, on_event: Callable[[Event], object]
    ) -> Outcome:
        core, pieces, taken = self._engine.core, request.pieces, 0
        start = time.perf_counter()
        try:
            core.submit([request])
            core.run_until(lambda: request.finish_reason or request.generated)
            first, is_last = time.perf_counter(), False
            while not is_last:
                core.run_until(lambda: request.finish_reason or len(pieces) > taken)  # noqa: B023
                is_last, new = bool(request.finish_reason), pieces[taken:]
                taken += len(new)
                for event in reader.read("".join(new), is_last):
                    on_event(event)
        finally:
            core.cancel([request])
        if request.error:
            raise AnybitError(request.error)
        return Outcome(
            is_whole=request.finish_reason == "stop",
            prompt_tokens=request.prompt_length,
            cached_tokens=request.cached_tokens,
            prompt_seconds=first - start,
            answer_tokens=request.generated,
            answer_seconds=time.perf_counter() - first,
        )
