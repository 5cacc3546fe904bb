"""A LoRA adapter, in the folder that PEFT saves."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anybit.checkpoint.config import read_json
from anybit.checkpoint.tensors import TensorFiles
from anybit.errors import CheckpointError, UnsupportedModelError
from anybit.ir.graph import Update

_READ = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"}
# These matter only to training, or only choose layers, which the tensors' names show.
_IGNORED = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
}
# Any other setting must be off. PiSSA, OLoRA, LoftQ and their like rewrite the base model.
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
KNOWN_SETTINGS = frozenset({*_READ, *_IGNORED, *_CHOICES})
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+)\.(lora_A\.weight|lora_B\.weight|lora_B\.bias|"
    r"lora_magnitude_vector)(?:\.weight)?"
)
_MERGE = "Merge the adapter into the model instead."


def layer_name(name: str) -> str:
    """Without the base model's prefix, which checkpoints may or may not have."""
    return name.removeprefix("model.").removeprefix("transformer.")


class Adapter:
    def __init__(self, path: str) -> None:
        self._folder = folder = Path(os.path.expanduser(path))
        if not os.path.isfile(folder / "adapter_config.json"):
            raise CheckpointError(
                f"{path} has no adapter_config.json. Name a folder that PEFT saved; for one on the "
                "Hub, `hf download` gives its folder."
            )
        self.settings = read_json(folder / "adapter_config.json")
        for key, value in ({"peft_type": "missing"} | self.settings).items():
            if value and key not in _READ | _IGNORED and value not in _CHOICES.get(key, ()):
                raise UnsupportedModelError(
                    f"The engine does not support {key} = {value!r} in the adapter {folder}. "
                    f"{_MERGE}"
                )
        if not (file := folder / "adapter_model.safetensors").exists():
            raise CheckpointError(
                f"{folder} has no {file.name}. anybit never unpickles: save the adapter again, "
                "with safe_serialization=True."
            )
        self._files = TensorFiles([file])
        self._modules: dict[str, str] = {}  # PEFT's name for each layer, until it is read
        self._keys: dict[tuple[str, str], str] = {}
        for key in self._files:
            if not (found := _KEY.fullmatch(key)):
                fix = "If it was not trained, save with save_embedding_layers=False. " * (
                    ".base_layer." in key
                )
                raise UnsupportedModelError(
                    f"The adapter {folder} holds {key!r}, and the engine runs only LoRA on linear "
                    f"layers. {fix or _MERGE}".strip()
                )
            self._modules[layer_name(found[1])] = found[1]
            self._keys[found[1], found[2]] = key
        if not self._modules:
            raise self._invalid("holds no tensors")

    def update(
        self,
        layer: str,
        shape: tuple[int, int],
        kept: slice | Tensor,
        base: Callable[[], Iterator[Tensor]],
        bias: Tensor | None,
    ) -> Update | None:
        """For the `kept` rows of a layer of that shape. `base` yields runs of those rows."""
        if (module := self._modules.pop(layer, None)) is None:
            return None
        rank = self._number(module, "r", "rank_pattern")
        alpha = self._number(module, "lora_alpha", "alpha_pattern")
        if not isinstance(rank, int) or rank < 1:
            raise self._invalid(f"gives {module} the rank {rank}")
        scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
        down = self._take(module, "lora_A.weight", rank, shape[1])
        up = self._take(module, "lora_B.weight", shape[0], rank)[kept] * scale
        gains = shift = None
        if self.settings.get("use_dora"):
            norms, row = [], 0
            for rows in base():
                norms.append(torch.addmm(rows, up[row : row + len(rows)], down).norm(dim=1))
                row += len(rows)
            magnitudes = self._take(module, "lora_magnitude_vector", shape[0])[kept]
            # A row of zeros stays so, where PEFT would divide by zero.
            gains = (magnitudes / torch.cat(norms)).nan_to_num(0, 0, 0)
            up = up * gains[:, None]
            shift = None if bias is None else (1 - gains) * bias  # DoRA does not scale the bias
        elif self.settings.get("lora_bias"):
            shift = self._take(module, "lora_B.bias", shape[0])[kept] * scale
        return Update(down, up, gains, shift)

    def check_all_read(self, is_elsewhere: Callable[[str], bool]) -> None:
        """`is_elsewhere` tells the layers that another process reads."""
        for (module, _), key in self._keys.items():
            if layer_name(module) not in self._modules:
                raise self._invalid(f"holds {key!r}, which its config does not call for")
            if not is_elsewhere(layer_name(module)):
                raise UnsupportedModelError(
                    f"The adapter {self._folder} changes {module}, which is not among this "
                    "model's attention, dense MLP or head layers. Use the model that it was "
                    "trained on; if that is this one, merge the adapter into it."
                )

    def _number(self, module: str, key: str, patterns_key: str) -> Any:
        value, patterns = self.settings.get(key, 8), self.settings.get(patterns_key) or {}
        if not isinstance(patterns, Mapping):
            raise self._invalid(f"has a {patterns_key} that is no JSON object")
        try:  # the first that matches the end of the name, as in PEFT
            matches = (v for each, v in patterns.items() if re.match(rf"(.*\.)?({each})$", module))
            value = next(matches, value)
        except re.error as error:
            raise self._invalid(f"has a bad pattern in {patterns_key}: {error}") from error
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise self._invalid(f"gives {module} the {key} {value!r}")
        return value

    def _take(self, module: str, kind: str, *shape: int) -> Tensor:
        if (key := self._keys.pop((module, kind), None)) is None:
            raise self._invalid(f"lacks {module}.{kind}")
        if (found := self._files.shape(key)) != shape:
            raise CheckpointError(
                f"In the adapter {self._folder}, {key!r} has shape {list(found)}, where the model "
                f"and the rank need {list(shape)}. Use the model that it was trained on."
            )
        stored = self._files[key]
        if not stored.is_floating_point() or not (values := stored.float()).isfinite().all():
            raise self._invalid(f"holds values in {key!r} that are no finite floats")
        return values

    def _invalid(self, problem: str) -> CheckpointError:
        return CheckpointError(f"The adapter {self._folder} {problem}. Copy or train it again.")
