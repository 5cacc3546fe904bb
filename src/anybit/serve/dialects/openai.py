"""What OpenAI's chats and completions share, with the fields that vLLM adds."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field

from anybit.engine.decoding.schema import Output, read_output
from anybit.engine.params import SamplingParams
from anybit.serve.bodies import Body, Count, Items, Strict, at_most
from anybit.serve.delivery import server_event
from anybit.serve.errors import ApiError, openai_error, unsupported
from anybit.serve.generation import Token, Update, Usage, Writer
from anybit.serve.settings import MAX_BIASES, MAX_CHOICES, MAX_TOP_LOGPROBS

_AS_IN_THE_ENGINE = (
    *("temperature", "top_p", "min_p", "seed", "n", "ignore_eos", "min_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop_token_ids", "include_stop_str_in_output", "skip_special_tokens", "bad_words"),
)

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class _StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingBody(Body):
    model_config = ConfigDict(extra="allow")  # for `output`
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        "length_penalty": 1,
        **{name: {} for name in ("vllm_xargs", "mm_processor_kwargs", "media_io_kwargs")},
        **dict.fromkeys(("guided_whitespace_pattern", "structural_tag")),
        **dict.fromkeys(("use_beam_search", "logits_processors", "watermarking")),
        **dict.fromkeys(("truncate_prompt_tokens", "repetition_detection", "prompt_embeds")),
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "logprob_token_ids")),
        **dict.fromkeys(("return_token_ids", "return_token_offsets", "return_prompt_text")),
        **dict.fromkeys(("return_weight_versions", "return_mm_kwargs", "cache_salt", "suffix")),
    }

    model: str | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[_TokenId, _Bias], at_most(MAX_BIASES)] = Field(default={})
    allowed_token_ids: Annotated[Items[int], Field(max_length=2**18)] | None = None
    bad_words: Annotated[Items[str], Field(max_length=MAX_BIASES)] = Field(default=[])
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: Count | None = None
    min_tokens: int = 0
    stop: str | Items[str] = Field(default=[])
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_BIASES)] = Field(default=[])
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def output(self) -> Output | None:
        """From `response_format`, or any of the fields that other servers have in its place."""
        return read_output(self.model_extra or {})

    def sampling(self, **more: Any) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "Use n.")
        if self.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "Use echo and logprobs, in /v1/completions.")
        return SamplingParams(
            **{name: getattr(self, name) for name in _AS_IN_THE_ENGINE},
            top_k=0 if self.top_k == -1 else self.top_k,  # as other servers write "no limit"
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            allowed_token_ids=self.allowed_token_ids,
            stop=self.stop or (),
            **more,
        )


class ChoicesWriter(Writer):
    """A subclass gives the names of its objects, and writes each choice."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, body: SamplingBody, model: str) -> None:
        self._options, self._spells_ids = body.stream_options, body.return_tokens_as_token_ids
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def whole_choice(self, update: Update) -> dict[str, Any]:
        raise NotImplementedError

    def streamed_choice(self, update: Update) -> dict[str, Any] | None:
        raise NotImplementedError

    def word(self, token: Token) -> str:
        if self._spells_ids:
            return f"token_id:{token.id}"
        try:
            return token.spelling.decode()
        except UnicodeDecodeError:  # part of a character, written as OpenAI does
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)

    def whole(self, updates: Sequence[Update], usage: Usage) -> Any:
        choices = [_place(each) | self.whole_choice(each) for each in updates]
        return self._envelope(self.WHOLE, choices, usage)

    def opening(self, usage: Usage) -> Iterable[bytes]:
        return ()

    def update(self, update: Update, usage: Usage) -> Iterator[bytes]:
        if choice := self.streamed_choice(update):
            shown = usage if self._options.continuous_usage_stats else None
            yield server_event(self._envelope(self.CHUNK, [_place(update) | choice], shown))

    def closing(self, usage: Usage) -> Iterator[bytes]:
        if self._options.include_usage:
            yield server_event(self._envelope(self.CHUNK, [], usage))
        yield b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield server_event(openai_error(error))

    def _envelope(self, kind: str, choices: list[Any], usage: Usage | None) -> dict[str, Any]:
        counts = usage and {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        return self._head | {"object": kind, "choices": choices, "usage": counts}


def choices_error(error: ApiError) -> dict[str, Any]:
    """Agents know by OpenAI's words that they must shorten their history."""
    if error.code == "context_length_exceeded":
        message = f"This is past the model's maximum context length. {error}"
        error = ApiError(error.status, message, error.param, error.code)
    return openai_error(error)


def _place(update: Update) -> dict[str, Any]:
    return {"index": update.choice, "finish_reason": update.end and update.end.reason}
