"""The engine's limits and options."""

import json
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from anybit.errors import InputError, suggestion

_CHOICES = {
    "kv_cache_dtype": ("float16", "int8"),
    "activations": (None, "int8", "float"),
    "speculation": (None, "ngram", "draft"),
}


def check_keys(given: Iterable[str], settings: Any) -> None:
    """`settings` is a dataclass."""
    known = [each.name for each in fields(settings)]
    for key in given:
        if key not in known:
            hint = suggestion(key, known) or f" It has {', '.join(known)}."
            raise InputError(f"{settings.__name__} has no setting {key!r}.{hint}")


def check_number(
    name: str, value: object, least: float, most: float = math.inf, whole: bool = False
) -> None:
    kind = numbers.Integral if whole else numbers.Real
    number: Any = value
    if (
        isinstance(value, bool)
        or not isinstance(value, kind)
        or not least <= number <= most
        or number == math.inf
    ):
        span = f"from {least:,} up" if most == math.inf else f"from {least:,} to {most:,}"
        raise InputError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """docs/running.md describes each setting. None means the model's own, or as much as fits."""

    device: str | None = None
    max_input_len: int | None = None
    max_seq_len: int | None = None
    max_batch_size: int = 32
    max_num_tokens: int = 512
    kv_cache_dtype: str = "float16"
    kv_cache_bytes: int | None = None
    activations: str | None = None
    speculation: str | None = None
    draft_model: str | None = None
    max_draft_tokens: int = 11
    adapters: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict, hash=False)
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    rank_timeout_seconds: int = 60

    def __new__(cls, *args: Any, **settings: Any) -> "EngineConfig":
        check_keys(settings, cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.device is not None:  # which may be a torch.device
            object.__setattr__(self, "device", str(self.device).strip().lower())
        for name in ("max_input_len", "max_seq_len", "kv_cache_bytes"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1, whole=True)
        for name, most in (
            ("max_batch_size", 4096),
            ("max_num_tokens", 65536),
            ("max_draft_tokens", 64),
            ("tensor_parallel", 1024),
            ("pipeline_parallel", 1024),
        ):
            check_number(name, getattr(self, name), 1, most, whole=True)
        check_number("rank_timeout_seconds", self.rank_timeout_seconds, 2, 86_400, whole=True)
        if not isinstance(self.adapters, Mapping) or not all(
            name and isinstance(name, str) and isinstance(folder, str | os.PathLike)
            for name, folder in self.adapters.items()
        ):
            raise InputError(f"adapters must map names to folders, not be {self.adapters!r}.")
        object.__setattr__(self, "adapters", {k: os.fspath(v) for k, v in self.adapters.items()})
        for name, choices in _CHOICES.items():
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, value.strip().lower())
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        if self.max_input_len and self.max_seq_len and self.max_input_len > self.max_seq_len:
            raise InputError(
                f"max_input_len ({self.max_input_len}) must not exceed max_seq_len "
                f"({self.max_seq_len})."
            )
        if self.draft_model is not None:
            object.__setattr__(self, "draft_model", str(self.draft_model))
            object.__setattr__(self, "speculation", self.speculation or "draft")
        if (self.speculation == "draft") != (self.draft_model is not None):
            raise InputError(
                "speculation='draft' and draft_model go together. Set draft_model alone."
            )

    @property
    def _ranks(self) -> int:
        return int(self.tensor_parallel * self.pipeline_parallel)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, default=int)

    @classmethod
    def from_json(cls, text: str | bytes) -> "EngineConfig":
        try:
            settings = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The engine's config is not valid JSON: {error}") from error
        if not isinstance(settings, dict):
            raise InputError("The engine's config must be a JSON object.")
        check_keys(settings, cls)
        return cls(**settings)
