"""One completion in progress."""

from collections.abc import Callable

from anybit.engine.decoding.grammar import Constraint
from anybit.engine.decoding.sampler import Logits, Sampler, top_logprobs
from anybit.engine.params import Completion, SamplingParams
from anybit.engine.scheduling.scheduler import Sequence
from anybit.engine.text.detokenizer import Detokenizer
from anybit.errors import AnybitError, first_line


class Request:
    """Only the thread that runs a step changes it; others read, or set `cancelled`."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        index: int,
        max_length: int,
        decode: Callable[[list[int]], str],
        constraint: Constraint | None,
        adapter: int,
    ) -> None:
        self.sequence = Sequence(list(prompt), adapter)
        self.prompt_length = len(prompt)
        self.pieces: list[str] = []
        self.logprobs: list[dict[int, float]] = []
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.is_at_fault = False  # for its error, as opposed to the engine
        self.cancelled = False
        self._max_length = max_length
        self._params = params
        self._sampler = Sampler(params, prompt, index)
        self._text = Detokenizer(decode, prompt, params.stop)
        self._constraint = constraint

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        return self._max_length - len(self.sequence.tokens)

    def extend(self, logits: Logits) -> int | None:
        """Samples a token. Returns it, or None if the request is over."""
        try:
            return self._extend(logits)
        except Exception as error:  # whatever it is, it must not end the other requests
            self.is_at_fault = isinstance(error, AnybitError)
            self.fail(first_line(error))
            return None

    def _extend(self, logits: Logits) -> int | None:
        constraint, stop_ids = self._constraint, self._params.stop_token_ids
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
        if piece := self._text.push(shown, last=stops or not self.remaining):
            self.pieces.append(piece)
        if stops or self._text.stopped:
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length"
        return None if self.finish_reason else token

    def fail(self, error: str) -> None:
        self.error, self.finish_reason = error, "error"

    def completion(self) -> Completion:
        return Completion(
            "".join(self.pieces),
            self.sequence.tokens[self.prompt_length :],
            self.finish_reason or "error",
            logprobs=None if self._params.logprobs is None else self.logprobs,
            error=self.error,
        )
