"""An adapter's tensors and ranks by their layers' names, whichever way PEFT spelt them."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from anybit.checkpoint.adapter import Adapter
from anybit.errors import CheckpointError, UnsupportedModelError
from anybit.formats.state import possible_keys
from anybit.models.sources import layer_name

TOKENS = "trainable_tokens_delta"  # the trained rows themselves, despite the name
_PART = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_magnitude_vector|lora_embedding_[AB]"
    rf"|{TOKENS}|trainable_tokens_original)(?:\.weight)?"
)
_WRAPPER = re.compile(
    r"\.(base_layer|original_module|token_adapter|modules_to_save(\.default)?)(?=\.|$)"
)


class AdapterTensors:
    """A tensor is either a part of a layer's LoRA or trained tokens, or was saved whole."""

    def __init__(self, adapter: Adapter) -> None:
        self.modules: dict[str, str] = {}  # PEFT's name for each layer that has parts
        self._adapter, self._settings = adapter, adapter.settings
        self._parts: dict[str, dict[str, str]] = {}
        self._saved: dict[str, list[str]] = {}
        self._unread: dict[str, str] = {}  # keys, and their layers
        self._visited: set[str] = set()
        for key in sorted(adapter.tensors, key=is_frozen):
            name = key.removeprefix("base_model.model.")
            if found := _PART.fullmatch(name):
                module = _WRAPPER.sub("", found[1])
                layer = layer_name(module)
                if found[1].endswith(".experts.base_layer"):  # one wrapper for each parameter
                    layer += ".base_layer"
                self.modules[layer] = module
                self._parts.setdefault(layer, {})[found[2]] = key
                if found[2] == "trainable_tokens_original":
                    continue
            else:
                name = layer_name(_WRAPPER.sub("", name))
                self._saved.setdefault(name, []).append(key)
                layer = name.rpartition(".")[0]
            self._unread[key] = layer

    @property
    def are_all_lora(self) -> bool:
        return not self._saved and not any(TOKENS in each for each in self._parts.values())

    def parts(self, layer: str) -> Collection[str]:
        self._visited.add(layer)
        return self._parts.get(layer, {})

    def has_table_lora(self, layer: str) -> bool:
        return any(each.startswith("lora_embedding") for each in self._parts.get(layer, ()))

    def shape(self, layer: str, part: str) -> tuple[int, ...]:
        return self._adapter.tensors.shape(self._key(layer, part))

    def take(self, layer: str, part: str, *shape: int) -> Tensor:
        """In fp32."""
        self._unread.pop(key := self._key(layer, part), None)
        return self.floats(key, *shape).float()

    def saved(self, name: str) -> list[str]:
        """The keys of a whole tensor. A trained copy comes before a frozen one."""
        keys = self._saved.get(name, [])
        for key in keys:
            for each in possible_keys(key):
                self._unread.pop(each, None)
        return keys

    def floats(self, key: str, *shape: int) -> Tensor:
        if (found := self._adapter.tensors.shape(key)) != shape:
            raise CheckpointError(
                f"In the adapter {self._adapter.folder}, {key!r} has shape {list(found)}, where "
                f"the model and the rank need {list(shape)}. Use the model that it was trained on."
            )
        return self._adapter.floats(key)

    def rank_and_scale(self, layer: str, parameter: str = "weight") -> tuple[int, float]:
        """Patterns are matched against a parameter's name, if that was the target."""
        name = f"{self.modules[layer]}.{parameter}"
        targets = self._settings.get("target_parameters") or ()
        if parameter == "weight" and not any(f".{name}".endswith(f".{each}") for each in targets):
            name = self.modules[layer]
        rank = self._number(name, "r", "rank_pattern")
        alpha = self._number(name, "lora_alpha", "alpha_pattern")
        if not isinstance(rank, int) or rank < 1:
            raise self._adapter.invalid(f"gives {name} the rank {rank}")
        return rank, alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def skip(self, layer: str) -> None:
        """For a layer that another process holds."""
        for key in self._parts.get(layer, {}).values():
            self._unread.pop(key, None)
        self.saved(f"{layer}.weight")

    def check_all_read(self, is_elsewhere: Callable[[str], bool]) -> None:
        """`is_elsewhere` tells the layers of another stage."""
        for key, layer in self._unread.items():
            if layer in self._visited:
                raise self._adapter.invalid(f"holds {key!r}, which its config does not call for")
            if not is_elsewhere(layer):
                raise UnsupportedModelError(
                    f"The adapter {self._adapter.folder} changes "
                    f"{self.modules.get(layer, layer or key)}, which this model lacks. Use the "
                    "model that it was trained on."
                )

    def _number(self, name: str, key: str, patterns_key: str) -> Any:
        value, patterns = self._settings.get(key, 8), self._settings.get(patterns_key) or {}
        invalid = self._adapter.invalid
        if not isinstance(patterns, Mapping):
            raise invalid(f"has a {patterns_key} that is no JSON object")
        try:  # the first that matches the end of the name, as in PEFT
            matches = (v for each, v in patterns.items() if re.match(rf"(.*\.)?({each})$", name))
            value = next(matches, value)
        except re.error as error:
            raise invalid(f"has a bad pattern in {patterns_key}: {error}") from error
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise invalid(f"gives {name} the {key} {value!r}")
        return value

    def _key(self, layer: str, part: str) -> str:
        if (key := self._parts[layer].get(part)) is None:
            raise self._adapter.invalid(f"lacks {self.modules[layer]}.{part}")
        return key


def is_frozen(key: str) -> bool:
    """Whether PEFT saved it from beneath a wrapper, where the model's own tensor stays."""
    return ".original_module." in key or ".base_layer." in key
