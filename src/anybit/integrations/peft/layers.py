"""Which of anybit's classes stands in for each of PEFT's in a quantized model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners import lora
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from anybit.integrations.peft.experts import FUSED_NAMES, FusedExperts
from anybit.integrations.peft.lora import Linear
from anybit.integrations.peft.merging import EmbeddingMerge, TokensMerge
from anybit.nn import Experts
from anybit.nn.convert import set_weight
from anybit.tensor import QuantizedTensor


class Embedding(EmbeddingMerge, lora.Embedding):
    pass


class TrainableTokens(TokensMerge, TrainableTokensLayer):
    pass


_OWN: dict[type, type] = {
    lora.Linear: Linear,
    lora.Embedding: Embedding,
    TrainableTokensLayer: TrainableTokens,
}


def _adapted_layers(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, BaseTunerLayer)]


def use_own_classes(model: nn.Module) -> None:
    for layer in _adapted_layers(model):
        base = layer.get_base_layer()
        if type(layer) in _OWN and isinstance(base, nn.Linear | nn.Embedding):
            layer.__class__ = _OWN[type(layer)]
        elif type(layer) is ParamWrapper and isinstance(base, Experts):
            layer.__class__ = FusedExperts if layer.parameter_name in FUSED_NAMES else ParamWrapper


@contextmanager
def other_methods_in_float(model: nn.Module) -> Iterator[None]:
    """Those other than LoRA merge by writing to the weight, and rounding would lose much of it."""
    packed, added_bytes = {}, 0
    for layer in _adapted_layers(model):
        if type(layer) not in _OWN.values():
            base = layer.get_base_layer()
            is_adapted = getattr(layer, "parameter_name", "weight") == "weight" and not layer.merged
            if is_adapted and isinstance(weight := getattr(base, "weight", None), QuantizedTensor):
                set_weight(base, values := weight.dequantize())
                packed[layer] = weight
                added_bytes += values.nbytes - weight.nbytes
    try:
        yield
    finally:
        for layer, weight in packed.items():
            if not layer.merged:  # PEFT refused, or no active adapter is on it
                added_bytes -= layer.get_base_layer().weight.nbytes - weight.nbytes
                layer.get_base_layer().weight = weight
    if added_bytes:
        warnings.warn(
            "Only LoRA and DoRA merge into quantized layers. To keep this tuning, its layers are "
            f"left in float, which adds {added_bytes / 1e6:,.1f} MB.",
            stacklevel=2,
        )
