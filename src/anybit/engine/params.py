"""What a request asks for, and what it gets back."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anybit.checkpoint.config import read_json
from anybit.engine.config import check_keys, check_number
from anybit.errors import CheckpointError, InputError, UnsupportedModelError

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_SCHEMA_BYTES = 2**16
MAX_SCHEMA_DEPTH = 32

# Each setting's least and greatest value, and whether it is whole.
_RANGES = {
    "max_tokens": (1, math.inf, True),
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
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """docs/running.md describes each setting. None means the model's generation_config.json."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    adapter: str | None = None

    def __new__(cls, *args: Any, **settings: Any) -> "SamplingParams":
        check_keys(settings, cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if getattr(self, name) is not None or getattr(type(self), name) is not None:
                check_number(name, getattr(self, name), *limits)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if (
            not isinstance(stop, Sequence)
            or len(stop) > MAX_STOPS
            or not all(
                isinstance(each, str) and 0 < len(each) <= MAX_STOP_CHARACTERS for each in stop
            )
        ):
            raise InputError(
                f"stop must be at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_CHARACTERS:,} "
                "characters."
            )
        bias, stop_ids = self.logit_bias or {}, self.stop_token_ids or ()
        if not isinstance(bias, Mapping) or not isinstance(stop_ids, Sequence):
            raise InputError(
                "logit_bias must map token ids to numbers, and stop_token_ids must list ids."
            )
        for token in (*bias, *stop_ids):
            check_number("A token id in logit_bias or stop_token_ids", token, 0, whole=True)
        for amount in bias.values():
            if amount != -math.inf:
                check_number("A logit_bias other than -inf", amount, -(10**9), 10**9)
        object.__setattr__(self, "stop", tuple(stop))
        object.__setattr__(self, "stop_token_ids", tuple(stop_ids))
        object.__setattr__(self, "logit_bias", dict(bias))
        if not isinstance(self.adapter, str | None):
            raise InputError(
                f"adapter must be a name in EngineConfig.adapters, not {self.adapter!r}."
            )
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _checked_schema(self.json_schema))


def _checked_schema(schema: object) -> dict[str, Any]:
    """A copy, in JSON's types."""
    if not isinstance(schema, Mapping):
        raise InputError(
            f"json_schema must be a dict, not {type(schema).__name__}. "
            "Of a pydantic model, pass model_json_schema()."
        )
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [each for own in inner for each in own if isinstance(each, Mapping | list | tuple)]
        level = list({id(each): each for each in level}.values())
    if level:
        raise InputError(f"The JSON schema is nested more than {MAX_SCHEMA_DEPTH} deep. Use $defs.")
    try:
        text = json.dumps(dict(schema), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema must hold only JSON's types: {error}") from error
    if len(text) > MAX_SCHEMA_BYTES:
        raise InputError(
            f"The JSON schema has {len(text):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. "
            "Shorten it."
        )
    return dict(json.loads(text))


@dataclass(frozen=True)
class Completion:
    """`finish_reason` is "stop", "length" or "error". `token_ids` include the one that stopped it.

    `logprobs`, if asked for, has a dict for each token: that token's and the likeliest ones'.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[dict[int, float]] | None = field(default=None, kw_only=True)
    error: str | None = field(default=None, kw_only=True)

    @classmethod
    def _from_json(cls, fields: dict[str, Any]) -> "Completion":
        tables = fields["logprobs"]
        logprobs = tables and [{int(token): own[token] for token in own} for own in tables]
        return replace(cls(**fields), logprobs=logprobs)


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
        path = folder / "generation_config.json"
        path = path if path.exists() else folder / "config.json"
        settings = {key: value for key, value in read_json(path).items() if value is not None}
        for key, neutral in _UNSUPPORTED.items():
            if settings.get(key) and settings[key] != neutral:
                raise UnsupportedModelError(
                    f"The engine does not support {key} = {settings[key]!r} in {path.name}."
                )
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
            raise CheckpointError(f"{path} is not valid. {error}") from error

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
