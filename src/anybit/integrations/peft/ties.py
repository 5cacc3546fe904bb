"""Merges into tied layers, such as an embedding and its head, so that each keeps its own update."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from anybit.tensor import QuantizedTensor
from anybit.tensor.update import is_same


@contextmanager
def kept_apart(model: Any) -> Iterator[None]:
    """For a merge that unloads the adapter. Layers that end up alike are tied again."""
    groups = _tied_layers(model)
    for name in (name for names in groups for name in names):
        for layer in model.get_submodule(name).modules():
            if isinstance(layer, BaseTunerLayer):
                base: Any = layer.get_base_layer()
                # PEFT writes to a float weight in place. A quantized one is replaced.
                if not isinstance(weight := base.weight, QuantizedTensor):
                    base.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    configs = _configs_that_tie(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*`tie_word_embeddings=")  # PEFT's advice on this
        yield
    are_tied = [_tie_again([model.get_submodule(name) for name in each]) for each in groups]
    for config in configs:
        config.tie_word_embeddings = all(are_tied)
    if not all(are_tied) and hasattr(model, "all_tied_weights_keys"):
        model.all_tied_weights_keys = {}  # or saving would leave the head out


def _configs_that_tie(model: nn.Module) -> list[Any]:
    configs = (vars(each).get("config") for each in model.modules())
    return [each for each in configs if getattr(each, "tie_word_embeddings", False)]


def _tied_layers(model: nn.Module) -> list[list[str]]:
    """The names of the layers that share each matrix, or did so until an earlier merge."""
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    weights: dict[str, Tensor] = {}
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        base: Any = module
        if isinstance(base, AuxiliaryTrainingWrapper):
            base = base.original_module
        if isinstance(base, BaseTunerLayer):
            base = base.get_base_layer()
        if module not in inside and isinstance(base, nn.Linear | nn.Embedding):
            inside.update(module.modules())
            weights[name] = base.weight
    groups = defaultdict(list)
    for name, weight in weights.items():
        source = declared.get(f"{name}.weight", "").removesuffix(".weight")
        groups[id(weights.get(source, weight))].append(name)
    return [names for names in groups.values() if len(names) > 1]


def _tie_again(layers: list[Any]) -> bool:
    """Returns whether they all share one weight."""
    first, *others = layers
    for layer in others:
        if layer.weight is not first.weight and is_same(layer.weight, first.weight):
            layer.weight = first.weight
    return all(layer.weight is first.weight for layer in others)
