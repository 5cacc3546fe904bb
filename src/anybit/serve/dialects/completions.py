"""OpenAI's /v1/completions."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from anybit.engine.replies.events import Text
from anybit.serve.bodies import Items
from anybit.serve.dialects.openai import ChoicesWriter, SamplingBody, TopCount, choices_error
from anybit.serve.errors import ApiError
from anybit.serve.exchange import Endpoint, Exchange
from anybit.serve.generation import Echo, Generation, Prompts, Token, Update


class CompletionBody(SamplingBody):
    UNSUPPORTED: ClassVar[dict[str, Any]] = SamplingBody.UNSUPPORTED | {
        "thinking_token_budget": None
    }

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def generation(self, model: str) -> Generation:
        if not (self.max_tokens or self.echo):
            raise ApiError(400, "max_tokens may be 0 only with echo.", "max_tokens")
        is_many = isinstance(self.prompt, list) and any(
            isinstance(each, str | list) for each in self.prompt[:1]
        )
        prompts: list[Any] = list(self.prompt) if is_many else [self.prompt]
        scored = self.logprobs if self.echo else None
        params = self.sampling(
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=scored if self.max_tokens else scored or 0,
        )
        source = Prompts(prompts, self.output(), self.echo, self.add_special_tokens)
        return Generation(model, source, params)


class _CompletionWriter(ChoicesWriter):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: str) -> None:
        super().__init__(body, model)
        self._has_logprobs = body.logprobs is not None
        self._written: Counter[int] = Counter()  # characters, by choice

    def whole_choice(self, update: Update) -> dict[str, Any]:
        text = "".join(each.text for each in update.events if isinstance(each, Text))
        return {
            "text": update.echo.text + text if update.echo else text,
            "logprobs": self._logprobs(update) if self._has_logprobs else None,
        }

    streamed_choice = whole_choice

    def _logprobs(self, update: Update) -> dict[str, Any]:
        tokens, offsets = list(update.tokens), []
        if echo := update.echo:
            tokens[:0], offsets = echo.tokens, list(_offsets(echo))
            self._written[update.choice] = len(echo.text)
        for token in update.tokens:
            offsets.append(self._written[update.choice])
            self._written[update.choice] += _characters(token.spelling)
        return {
            "tokens": list(map(self.word, tokens)),
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [self._likeliest(each) for each in tokens],
            "text_offset": offsets,
        }

    def _likeliest(self, token: Token) -> dict[str, float | None] | None:
        table: dict[str, float | None] = {}
        for each in token.likeliest:  # of two that are spelled alike, the likelier stays
            table.setdefault(self.word(each), each.logprob)
        return table or None


def _offsets(echo: Echo) -> Iterator[int]:
    """The text lacks the start token, and the space that SentencePiece puts before it."""
    text, at, characters = echo.text.encode(), 0, 0
    for token in echo.tokens:
        yield characters
        forms = token.spelling, token.spelling.removeprefix(b" ")
        found = next((each for each in forms if text.startswith(each, at)), None)
        if found is None:  # a special token that is not shown, or a text that was normalized
            found = b"" if token.is_special else text[at : at + len(token.spelling)]
        at, characters = at + len(found), characters + _characters(found)


def _characters(spelling: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in spelling)


async def _complete(exchange: Exchange) -> Response:
    body = await exchange.body(CompletionBody)
    model = await exchange.model_name(body.model)
    generation = await asyncio.to_thread(body.generation, model)
    return await exchange.generate(generation, _CompletionWriter(body, model), body.stream)


def endpoints() -> list[Endpoint]:
    return [Endpoint("POST", "/v1/completions", _complete, choices_error)]
