"""One completion in progress."""

import math
from collections.abc import Iterable
from typing import Any, Literal, Protocol, Self

from anybit.engine.decoding.sampler import Logits, Sampler, top_logprobs
from anybit.engine.params import Completion, SamplingParams
from anybit.engine.scheduling.sequence import Sequence, Span
from anybit.engine.text.detokenizer import Detokenizer
from anybit.errors import AnybitError, first_line

# Whose fault an error is: the request's own, the model's for giving NaN, or the engine's.
Fault = Literal["request", "model", "engine"]

_NOT_FINITE = (
    "The model gave NaN or infinity in place of logits. Its weights or its adapter's may be "
    "damaged; if `anybit inspect` passes them, run `anybit doctor`."
)
_MOST_UNREAD = 16  # pieces


class Constraint(Protocol):
    """Limits which tokens may come next."""

    @property
    def is_complete(self) -> bool: ...
    def copy(self) -> Self: ...
    def restrict(self, logits: Logits, stops: Iterable[int]) -> Logits: ...
    def advance(self, token: int) -> None: ...


class Backlog:
    """A stream's text. While much of it is unread, its request pauses."""

    def __init__(self, request: "Request") -> None:
        self._pieces, self._taken = request.pieces, 0
        request.sequence.is_paused = lambda: len(self) >= _MOST_UNREAD

    def __len__(self) -> int:
        return len(self._pieces) - self._taken

    def take(self) -> str:
        self._taken += 1
        return self._pieces[self._taken - 1]


class Request:
    """Only the thread that runs a step changes it; others read, or set `cancelled`."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_length: int,
        sampler: Sampler,
        text: Detokenizer | None = None,
        constraint: Constraint | None = None,
        adapter: int = 0,
        vocabulary: int | None = None,
        spans: Iterable[Span] = (),
        positions: list[list[int]] | None = None,
        images: Any = None,
    ) -> None:
        """The prompt's tokens within `spans` are placeholders, which the model never reads."""
        self.sequence = Sequence(
            list(prompt), adapter, tuple(spans), positions, params.stop_token_ids, images
        )
        self.prompt_length = len(prompt)
        self.pieces: list[str] = []
        self.logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[dict[int, float] | None] = []
        if params.prompt_logprobs is not None:
            self.prompt_logprobs.append(None)  # nothing predicts the first token
            self.sequence.unscored = 0 if len(prompt) > 1 else None
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.fault: Fault | None = None
        self.cancelled = False
        self._max_length = max_length
        self._params = params
        self._sampler = sampler
        self._text = text
        self._constraint = constraint
        self._vocabulary = vocabulary  # a step's logits are as wide as its widest adapter's

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        return self._max_length - len(self.sequence.tokens)

    @property
    def cached_tokens(self) -> int:
        """Of the prompt. It is known by the first token."""
        return self.sequence.reused or 0

    @property
    def stop_string(self) -> str | None:
        """The one that ended it."""
        return self._text.stopped if self._text else None

    def score(self, logits: Logits) -> None:
        """Takes a row for each of the prompt's positions, from the first that is unscored."""
        tables, count = self.prompt_logprobs, self._params.prompt_logprobs or 0
        for row in logits[:, : self._vocabulary]:
            if not math.isfinite(row.max()):
                return self.fail(_NOT_FINITE, "model")
            tables.append(top_logprobs(row, self.sequence.tokens[len(tables)], count))
        self.sequence.unscored = len(tables) - 1 if len(tables) < self.prompt_length else None

    def extend(self, logits: Logits) -> int | None:
        """Samples a token. Returns it, or None if the request is over."""
        if not self.remaining:  # it wanted only the prompt's log-probabilities
            self.finish_reason = "length"
            return None
        logits = logits[: self._vocabulary]
        try:
            return self._extend(logits)
        except Exception as error:  # whatever it is, it must not end the other requests
            if not math.isfinite(logits.max()):  # which the sampler finds at no cost
                self.fail(_NOT_FINITE, "model")
            else:
                self.fail(
                    first_line(error), "request" if isinstance(error, AnybitError) else "engine"
                )
            return None

    def _extend(self, logits: Logits) -> int | None:
        constraint, stop_ids = self._constraint, self._params.stop_token_ids
        if constraint and not math.isfinite(logits.max()):  # which it might hide from the sampler
            raise FloatingPointError
        token = self._sampler.choose(
            constraint.restrict(logits, stop_ids) if constraint else logits
        )
        self.sequence.tokens.append(token)
        if self._params.logprobs is not None:
            self.logprobs.append(top_logprobs(logits, token, self._params.logprobs))
        is_stop = token in stop_ids
        if constraint and not is_stop:
            constraint.advance(token)
        stops = is_stop or bool(constraint and constraint.is_complete)
        shown = None if is_stop and not self._params.include_stop_str_in_output else token
        text, may_stop = self._text, self.generated > self._params.min_tokens
        if text and (piece := text.push(shown, stops or not self.remaining, may_stop)):
            self.pieces.append(piece)
        if stops or (text and text.stopped):
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length"
        return None if self.finish_reason else token

    def fail(self, error: str, fault: Fault = "engine") -> None:
        self.error, self.fault, self.finish_reason = error, fault, "error"

    def completion(self) -> Completion:
        return Completion(
            "".join(self.pieces),
            self.sequence.tokens[self.prompt_length :],
            self.finish_reason or "error",
            logprobs=None if self._params.logprobs is None else self.logprobs,
            prompt_logprobs=self.prompt_logprobs or None,
            error=self.error,
            cached_tokens=self.cached_tokens,
        )
