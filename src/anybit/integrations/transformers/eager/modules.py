"""Transformers' module for each adapter. They share the model's weights."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anybit.checkpoint.adapter import Adapter, holds_adapter
from anybit.integrations.transformers.models import load_config, load_model, with_adapter
from anybit.tensor import QuantizedTensor


def load_modules(
    folder: Path, adapters: Sequence[Adapter | None], dtype: torch.dtype, device: torch.device
) -> list[Any]:
    """An adapter beside the weights is part of the model, and beneath all the others."""
    config = load_config(folder)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # since torch's fused attention drops the cap
    base = load_model(folder, dtype, device=device, config=config, without_adapter=True)
    if holds_adapter(folder):
        adapters = [None if each and each.is_copy_of(folder) else each for each in adapters]
        base = with_adapter(base, Adapter(folder), folder, merged=any(adapters))
    return [with_adapter(twin(base), each, folder) if each else base for each in adapters]


def weight_bytes(modules: Sequence[Any]) -> int:
    """Of the first, and of whatever else the others hold in floats."""
    floats = {
        each.data_ptr(): each.nbytes
        for module in modules
        for each in module.parameters()
        if not isinstance(each, QuantizedTensor)
    }
    packed = (each for each in modules[0].parameters() if isinstance(each, QuantizedTensor))
    return sum(floats.values()) + sum(each.nbytes for each in packed)


def twin(module: Any) -> Any:
    """Layers and parameters of its own, which may be replaced, over the same memory."""

    def alias(tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(tensor.detach(), requires_grad=False) if is_parameter else tensor

    tensors = chain(module.parameters(), module.buffers())
    return deepcopy(module, {id(each): alias(each) for each in tensors})
