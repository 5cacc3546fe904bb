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


class Constraint(Protocol):
    """Limits which tokens may come next."""

    @property
    def is_complete(self) -> bool: ...
    def copy(self) -> Self: ...
    def restrict(self, logits: Logits, stops: Iterable[int]) -> Logits: ...
    def advance(self, token: int) -> None: ...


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

    def extend(self, logits: Logits) -> int | None:
        """Samples a token. Returns it, or None if the request is over."""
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
        shown = None if token in stop_ids else token
        if constraint and shown is not None:
            constraint.advance(token)
        stops = shown is None or bool(constraint and constraint.is_complete)
        text = self._text
        if text and (piece := text.push(shown, last=stops or not self.remaining)):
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
            error=self.error,
        )
