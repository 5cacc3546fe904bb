"""Narrows what a merge has left in fp32, as far as the tuning allows."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from anybit.finetune.merging.kept import LEAST_SHARE, Sketches
from anybit.formats import BLOCK
from anybit.nn import Linear
from anybit.nn.convert import convert, is_transposed
from anybit.tensor import QuantizedTensor, quantize_tensor
from anybit.tensor.random_rounding import round_at_random, rounding_variance
from anybit.tensor.update import float_values

# The squared error that rounding may add, over the update's own square. A model hardly feels noise
# that is independent, and feels an update, whose parts pull together, hundreds of times as much.
_MOST_NOISE = 4.0


def quantized_weights(model: nn.Module) -> dict[str, QuantizedTensor]:
    """By the names of their layers."""
    weights = ((name, getattr(each, "weight", None)) for name, each in model.named_modules())
    return {name: each for name, each in weights if isinstance(each, QuantizedTensor)}


def requantize(model: nn.Module, before: dict[str, QuantizedTensor]) -> None:
    """For the layers whose weight was quantized `before` the merge, such as a trained head."""
    activations = next((e.activations for e in model.modules() if isinstance(e, Linear)), "int8")
    groups = defaultdict(list)
    for name in before:
        if not isinstance(weight := model.get_parameter(f"{name}.weight"), QuantizedTensor):
            groups[id(weight)].append(name)
    for names in groups.values():
        layers = [model.get_submodule(name) for name in names]
        values = layers[0].get_parameter("weight").detach()
        values = values.T if is_transposed(layers[0]) else values
        if (fitted := _narrowest(before[names[0]], values)) is not None:
            shared = nn.Parameter(fitted, requires_grad=False)
            for layer in layers:
                convert(layer, shared, activations)


def _narrowest(old: QuantizedTensor, values: Tensor) -> QuantizedTensor | None:
    """In the old format or in int8, if that error is small beside the change."""
    changes = (values - float_values(old)).square().sum(1)
    for format, group_size in ((old.format, old.group_size), ("int8", BLOCK)):
        fitted = quantize_tensor(values, format, group_size)
        errors = (float_values(fitted) - values).square().sum(1)
        # Row by row too, or a few new tokens would outweigh a light tuning of all the others.
        shares = (errors / changes)[changes > 0].clamp(max=1)
        if all(each <= 1 - LEAST_SHARE for each in (errors.sum() / changes.sum(), shares.mean())):
            return fitted
    return None


def narrow(model: nn.Module, dtype: torch.dtype, updates: Sketches) -> None:
    """Takes an fp32 model to `dtype`, unless the tuning would drown in that rounding."""
    if dtype.itemsize >= 4:
        return
    weights = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
    floats = {n: each for n, each in weights.items() if not isinstance(each, QuantizedTensor)}
    noises = {name: rounding_variance(each, dtype) for name, each in floats.items()}
    # Some models keep a few vectors in fp32 on purpose.
    wide = {n for n, each in floats.items() if each.dim() < 2 and noises[n] and n not in updates}
    signal = sum(float(updates[name].square().sum()) for name in floats.keys() & updates.keys())
    if not sum(noises[name] for name in floats.keys() - wide) <= _MOST_NOISE * signal:
        return
    for name, weight in weights.items():
        if name in floats and name in updates:
            weight.data = round_at_random(weight.data, dtype)
        elif name not in wide:
            weight.data = weight.data.to(dtype)
