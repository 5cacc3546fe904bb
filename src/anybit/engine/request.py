"""One completion in progress."""

from anybit.engine.detokenizer import Detokenizer
from anybit.engine.params import Completion, SamplingParams
from anybit.engine.sampler import Logits, Sampler, top_logprobs
from anybit.engine.scheduler import Sequence
from anybit.engine.tokenizer import Tokenizer
from anybit.errors import first_line


class Request:
    """Only the thread that runs a step changes it; others read, or set `cancelled`."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        index: int,
        max_length: int,
        tokenizer: Tokenizer,
    ) -> None:
        self.sequence = Sequence(list(prompt))
        self.pieces: list[str] = []
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.cancelled = False
        self._prompt_length = len(prompt)
        self._max_length = max_length
        self._params = params
        self._sampler = Sampler(params, prompt, index)
        self._text = Detokenizer(tokenizer.decode, prompt, params.stop)
        self._logprobs: list[dict[int, float]] = []

    @property
    def remaining(self) -> int:
        return self._max_length - len(self.sequence.tokens)

    def extend(self, logits: Logits) -> int | None:
        """Samples a token. Returns it, or None if the request is over."""
        try:
            token = self._sampler.choose(logits)
        except Exception as error:  # whatever it is, it must not end the other requests
            self.fail(first_line(error))
            return None
        self.sequence.tokens.append(token)
        if self._params.logprobs is not None:
            self._logprobs.append(top_logprobs(logits, token, self._params.logprobs))
        stops = token in self._params.stop_token_ids
        if piece := self._text.push(None if stops else token, last=stops or not self.remaining):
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
            self.sequence.tokens[self._prompt_length :],
            self.finish_reason or "error",
            logprobs=None if self._params.logprobs is None else self._logprobs,
            error=self.error,
        )
