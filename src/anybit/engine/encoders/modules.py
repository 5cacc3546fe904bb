"""The modules that sentence-transformers runs after the transformer, read from their folders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from anybit.checkpoint.config import read_json
from anybit.checkpoint.tensors import TensorFiles, check_shape
from anybit.errors import CheckpointError, UnsupportedModelError

Function = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states), device=states.device).to(states)
    return weights @ states / weights.sum()


# Each mode's flag in older files, and its function of the states and the first one's position.
# Those files join their modes in this order.
_POOLINGS: Mapping[str, tuple[str, Callable[[Tensor, int], Tensor]]] = {
    "cls": ("cls_token", lambda states, _: states[0]),
    "max": ("max_tokens", lambda states, _: states.amax(0)),
    "mean": ("mean_tokens", lambda states, _: states.mean(0)),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda states, _: states.sum(0) / len(states) ** 0.5,
    ),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states, _: states[-1]),
}
_ACTIVATIONS = (
    *("Identity", "Tanh", "Sigmoid", "ReLU", "ReLU6", "LeakyReLU", "GELU", "SiLU", "ELU", "SELU"),
    *("Mish", "Softplus", "Softsign", "Hardtanh", "LogSigmoid"),
)


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    include_prompt: bool

    def __call__(self, states: Tensor, prompt_tokens: int) -> Tensor:
        """states: [tokens, hidden]. At least the last token counts."""
        first = 0 if self.include_prompt else min(prompt_tokens, len(states) - 1)
        return torch.cat([_POOLINGS[mode][1](states[first:], first) for mode in self.modes])


class Stage(NamedTuple):
    """A module that maps [texts, width] to [texts, its own width]."""

    apply: Function
    width: int


def read_pooling(folder: Path) -> Pooling:
    settings = read_json(folder / "config.json")
    flagged = [
        mode for mode, (flag, _) in _POOLINGS.items() if settings.get(f"pooling_mode_{flag}")
    ]
    modes = settings.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, modes if isinstance(modes, list) else [modes]))
    for mode in modes:
        if mode not in _POOLINGS:
            raise UnsupportedModelError(
                f"The engine lacks the pooling_mode {mode!r:.60}. It has {', '.join(_POOLINGS)}."
            )
    return Pooling(modes, bool(settings.get("include_prompt", True)))


def activation(path: object) -> Function:
    """From a name such as "torch.nn.modules.activation.Tanh". Nothing is imported."""
    package, _, name = str(path).rpartition(".")
    if not f"{package}.".startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise UnsupportedModelError(
            f"The engine lacks the activation {path!r:.100}. It has torch's "
            f"{', '.join(_ACTIVATIONS)}."
        )
    function: Function = getattr(nn, name)()
    return function


def _dense(folder: Path, width: int) -> Stage:
    settings = _settings(folder)
    rows = settings.get("out_features")
    if type(rows) is not int:
        raise CheckpointError(f"{folder / 'config.json'} lacks out_features. Copy it again.")
    weight = _tensor(folder, "linear.weight", rows, width)
    bias = _tensor(folder, "linear.bias", rows) if settings.get("bias", True) else None
    activate = activation(settings.get("activation_function", "torch.nn.Tanh"))
    has_residual = settings.get("use_residual")
    bypass = None
    if has_residual and rows != width:
        bypass = _tensor(folder, "residual.weight", rows, width)

    def apply(x: Tensor) -> Tensor:
        y = activate(functional.linear(x, weight, bias))
        if has_residual:
            return y + (x if bypass is None else functional.linear(x, bypass))
        return y

    return Stage(apply, rows)


def _layer_norm(folder: Path, width: int) -> Stage:
    weight, bias = (_tensor(folder, f"norm.{part}", width) for part in ("weight", "bias"))
    return Stage(lambda x: functional.layer_norm(x, (width,), weight, bias), width)


def _normalize(folder: Path, width: int) -> Stage:
    _settings(folder)
    return Stage(functional.normalize, width)


STAGES: Mapping[str, Callable[[Path, int], Stage]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "Dropout": lambda folder, width: Stage(lambda x: x, width),
}


def _settings(folder: Path) -> dict[str, Any]:
    settings = read_json(path) if (path := folder / "config.json").exists() else {}
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding", "scores"):
            raise UnsupportedModelError(
                f"The engine does not support {key} = {settings[key]!r:.60} in {path}."
            )
    return settings


def _tensor(folder: Path, key: str, *shape: int) -> Tensor:
    if not (path := folder / "model.safetensors").exists():
        raise CheckpointError(
            f"{folder} has no model.safetensors, and anybit never unpickles a checkpoint. Load the "
            "model with sentence-transformers and save it again."
        )
    files = TensorFiles([path])
    if key not in files:
        raise CheckpointError(f"{path} lacks {key}. Download or copy it again.")
    check_shape(key, files.shape(key), shape)
    return files[key].to(torch.float32, copy=True)
