"""What a request asks for, and what it gets back."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anybit.checkpoint.config import read_json
from anybit.engine.decoding.schema import checked_schema
from anybit.engine.values import check_keys, flag, is_unset, number
from anybit.errors import CheckpointError, InputError, UnsupportedModelError

MAX_STOPS = 64
MAX_BAD_WORDS = 1024
MAX_STOP_CHARACTERS = 1024

# Each setting's least and greatest value, and whether it is whole.
_RANGES = {
    "max_tokens": (0, math.inf, True),
    "min_tokens": (0, math.inf, True),
    "temperature": (0, math.inf, False),
    "top_k": (0, math.inf, True),
    "top_p": (0, 1, False),
    "min_p": (0, 1, False),
    "repetition_penalty": (0.01, 100, False),
    "presence_penalty": (-2, 2, False),
    "frequency_penalty": (-2, 2, False),
    "seed": (-(2**63), 2**64 - 1, True),
    "n": (1, 1024, True),
    "logprobs": (0, 1024, True),
    "prompt_logprobs": (0, 1024, True),
}
_FLAGS = ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """docs/running.md describes each setting. None means the model's generation_config.json."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: str | Sequence[str] = ()
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    adapter: str | None = None

    def __new__(cls, *args: Any, **settings: Any) -> "SamplingParams":
        check_keys(settings, cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        read: dict[str, Any] = {}
        for name, limits in _RANGES.items():
            value, default = getattr(self, name), getattr(type(self), name)
            # temperature=False may as well mean 0 as the default, so it is refused.
            is_default = is_unset(value) if name.endswith("logprobs") else value is None
            read[name] = default if is_default else number(name, value, *limits)
        for name in _FLAGS:
            value = getattr(self, name)
            read[name] = getattr(type(self), name) if value is None else flag(name, value)
        allowed = self.allowed_token_ids
        read |= {
            "stop": _checked_texts("stop", self.stop, MAX_STOPS),
            "bad_words": _checked_texts("bad_words", self.bad_words, MAX_BAD_WORDS),
            "stop_token_ids": _checked_ids("stop_token_ids", self.stop_token_ids),
            "allowed_token_ids": (
                None if is_unset(allowed) else _checked_ids("allowed_token_ids", allowed)
            ),
            "logit_bias": _checked_bias(self.logit_bias or {}),
            "json_schema": None if self.json_schema is None else checked_schema(self.json_schema),
            "adapter": None if is_unset(self.adapter) else self.adapter,
        }
        if not isinstance(read["adapter"], str | None):
            raise InputError(
                f"adapter must be a name in EngineConfig.adapters, not {self.adapter!r}."
            )
        for name, value in read.items():
            object.__setattr__(self, name, value)
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise InputError("max_tokens must be at least 1, unless prompt_logprobs is set.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )
        if self.allowed_token_ids == ():
            raise InputError("allowed_token_ids is empty. Leave it out to allow every token.")


def _checked_texts(name: str, texts: Any, most: int) -> tuple[str, ...]:
    texts = [texts] if isinstance(texts, str) else texts or ()
    if (
        not isinstance(texts, Sequence | set | frozenset)
        or len(texts) > most
        or not all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_CHARACTERS for each in texts)
    ):
        raise InputError(
            f"{name} must be at most {most:,} strings, each of 1 to {MAX_STOP_CHARACTERS:,} "
            "characters."
        )
    return tuple(texts)


def _checked_ids(name: str, ids: Any) -> tuple[int, ...]:
    ids = ids.tolist() if hasattr(ids, "tolist") else () if is_unset(ids) else ids
    ids = ids if isinstance(ids, Collection) and not isinstance(ids, str) else [ids]
    return tuple(number(f"A token id in {name}", each, 0, whole=True) for each in ids)


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not be {bias!r:.60}.")
    return {
        number("A token id in logit_bias", token, 0, whole=True): -math.inf
        if amount == -math.inf
        else number("A logit_bias other than -inf", amount, -(10**9), 10**9)
        for token, amount in bias.items()
    }


@dataclass(frozen=True)
class Completion:
    """`finish_reason` is "stop", "length" or "error". `token_ids` include the one that stopped it.

    `logprobs`, if asked for, has a dict for each token: that token's and the likeliest ones'.
    `prompt_logprobs` is the like for the prompt, with None for its first token. `cached_tokens`
    of the prompt were reused, and not computed.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[dict[int, float]] | None = field(default=None, kw_only=True)
    prompt_logprobs: list[dict[int, float] | None] | None = field(default=None, kw_only=True)
    error: str | None = field(default=None, kw_only=True)
    cached_tokens: int = field(default=0, kw_only=True, compare=False)


# Keys of generation_config.json that change the output and that we lack, with their neutral values.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(
        (
            *("no_repeat_ngram_size", "bad_words_ids", "min_length", "min_new_tokens", "top_h"),
            *(
                "forced_bos_token_id",
                "forced_eos_token_id",
                "begin_suppress_tokens",
                "sequence_bias",
            ),
            *("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "exponential_decay_length_penalty"),
        ),
        0,
    ),
}


@dataclass(frozen=True)
class ModelDefaults:
    params: SamplingParams
    eos_token_ids: frozenset[int]
    settings: Mapping[str, Any]  # generation_config.json as it is

    @classmethod
    def read(cls, folder: Path) -> "ModelDefaults":
        """Refuses the keys that the sampler lacks."""
        path = folder / "generation_config.json"
        path = path if path.exists() else folder / "config.json"
        settings = read_json(path)
        for key, neutral in _UNSUPPORTED.items():
            if settings.get(key) and settings[key] != neutral:
                raise UnsupportedModelError(
                    f"The engine does not support {key} = {settings[key]!r} in {path.name}."
                )
        return cls.of(settings, path)

    @classmethod
    def of(cls, settings: Mapping[str, Any], source: Path) -> "ModelDefaults":
        """It passes over the keys that the sampler lacks."""
        settings = {key: value for key, value in settings.items() if value is not None}
        samples, eos = bool(settings.get("do_sample")), settings.get("eos_token_id", [])
        try:
            params = SamplingParams(
                max_tokens=settings.get("max_new_tokens", 256),
                temperature=settings.get("temperature", 1) if samples else 0,
                top_k=max(0, settings.get("top_k", 50 if samples else 0)),
                top_p=settings.get("top_p", 1),
                min_p=settings.get("min_p", 0),
                repetition_penalty=settings.get("repetition_penalty", 1),
                logit_bias=dict.fromkeys(settings.get("suppress_tokens", ()), -math.inf),
                stop=settings.get("stop_strings", ()),
            )
            return cls(params, frozenset(eos if isinstance(eos, list) else [eos]), settings)
        except (InputError, TypeError) as error:
            raise CheckpointError(f"{source} is not valid. {error}") from error

    def fill(self, params: SamplingParams, prompt_length: int, vocabulary: int) -> SamplingParams:
        ours = self.params
        unset: dict[str, Any] = {
            name: getattr(ours, name) for name in _RANGES if getattr(params, name) is None
        }
        total = self.settings.get("max_length")
        if (
            "max_tokens" in unset
            and "max_new_tokens" not in self.settings
            and isinstance(total, int)
        ):
            unset["max_tokens"] = max(1, total - prompt_length)
        if "max_tokens" in unset:
            unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
        banned = {token: bias for token, bias in ours.logit_bias.items() if token < vocabulary}
        eos = () if params.ignore_eos else self.eos_token_ids
        return replace(
            params,
            **unset,
            logit_bias={**banned, **params.logit_bias},
            stop=params.stop or ours.stop,
            stop_token_ids=[
                *params.stop_token_ids,
                *(each for each in eos if isinstance(each, int) and each >= 0),
            ],
        )
