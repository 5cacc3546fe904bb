"""Checked access to a model's config.json."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from anybit.errors import CheckpointError, UnsupportedModelError
from anybit.ir.ops import Activation

MAX_COUNT = 2**24
MAX_LAYERS = 1024

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

Item = TypeVar("Item")


class Settings:
    """Defaults are Transformers', for the keys that older checkpoints leave out."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings({**defaults, **self.values})

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._invalid(key, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._invalid(key, "a positive number")
        return float(value)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default))

    def items(self, key: str, *kinds: type[Item]) -> list[Item]:
        values = self._get(key, [])
        if not isinstance(values, list) or not all(isinstance(each, kinds) for each in values):
            raise self._invalid(key, f"a list of {kinds[0].__name__}")
        return values

    def table(self, key: str) -> dict[str, Any]:
        values = self._get(key, {})
        if not isinstance(values, dict):
            raise self._invalid(key, "an object")
        return values

    def activation(self, key: str, default: str) -> Activation:
        name = str(self._get(key, default))
        self.refuse_if(key, name not in _ACTIVATIONS)
        return _ACTIVATIONS[name]

    def refuse_if(self, key: str, unsupported: bool) -> None:
        if unsupported:
            raise UnsupportedModelError(
                f"The engine does not support {key} = {self.values.get(key)!r} in config.json."
            )

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.has(key) else default

    def _invalid(self, key: str, need: str) -> CheckpointError:
        return CheckpointError(
            f"{key} in config.json must be {need}, not {self.values.get(key)!r}."
        )
