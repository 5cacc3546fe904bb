"""Puts an adapter on a model through PEFT, and merges it. PEFT itself only warns of a misfit."""

import re
import warnings
from dataclasses import fields
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from torch import Tensor, nn

from anybit.checkpoint.adapter import KNOWN_SETTINGS, Adapter
from anybit.checkpoint.tensors import check_shape
from anybit.errors import AnybitError, CheckpointError
from anybit.integrations.peft.wrapping import using_internals
from anybit.nn.convert import convert, convert_tied_heads, has_quantized_layers
from anybit.tensor import QuantizedTensor
from anybit.tensor.fit import check_values
from anybit.tensor.update import differing_rows, float_values, with_rows

_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.)")
# Beside a resized embedding, PEFT saves what its wrappers hold a second time, under other names.
_SECOND_COPY = re.compile(r"\.(modules_to_save\.|trainable_tokens_(delta|original)$)")


def saved_weights(adapter: Adapter) -> dict[str, str]:
    """The adapter's key for each of the model's own tensors that it holds whole."""
    keys = (key for key in adapter.tensors if ".lora_" not in key and ".trainable_" not in key)
    return {_WRAPPERS.sub("", key.removeprefix(_PREFIX)): key for key in keys}


def adapted_names(adapter: Adapter) -> list[str]:
    """Of the layers that have LoRA."""
    keys = (key for key in adapter.tensors if ".lora_" in key)
    return [key.removeprefix(_PREFIX).partition(".lora_")[0] for key in keys]


def resize_vocabulary(model: Any, size: int) -> None:
    """A new token gets the mean row, unless the adapter brings its own."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    rows, old_head = len(layers[0].weight), layers[1]
    means = [None if each is None else float_values(each.weight).mean(0) for each in layers]
    is_tied = old_head is None or old_head.weight is layers[0].weight
    model.resize_token_embeddings(size, mean_resizing=False)
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    for layer, mean in zip(layers[: 1 if is_tied else 2], means, strict=False):
        layer.weight[rows:] = mean
    if getattr(layers[1], "bias", None) is not None:
        layers[1].bias[rows:] = old_head.bias[:rows].mean()
    if not is_tied and isinstance(old_head.weight, QuantizedTensor):
        # Transformers has made a float head. The old one's codes still serve.
        old_head.weight.data = layers[1].weight.data
        convert(layers[1], old_head.get_parameter("weight"), old_head.activations)
    convert_tied_heads(model)


def attach(model: Any, adapter: Adapter) -> Any:
    """Returns PEFT's model, in fp32."""
    known = {each.name for each in fields(LoraConfig) if each.init} & KNOWN_SETTINGS
    settings = {key: each for key, each in adapter.settings.items() if key in known}
    settings |= {"init_lora_weights": True, "inference_mode": True}
    settings |= {"base_model_name_or_path": None, "task_type": None}
    tensors = {_PREFIX + key.removeprefix(_PREFIX): _read(adapter, key) for key in adapter.tensors}
    try:
        with warnings.catch_warnings():
            # Our GPT-2 has plain layers, and a merge keeps tied ones apart.
            warnings.filterwarnings("ignore", "(?s)fan_in_fan_out|.*tie_word_embeddings=")
            tuned = get_peft_model(model, LoraConfig(**settings), low_cpu_mem_usage=True)
        _write_base_weights(tuned, tensors)
        report: Any = set_peft_model_state_dict(tuned, tensors, low_cpu_mem_usage=True)
    except CheckpointError as error:
        raise _misfit(adapter, str(error).partition(". ")[0]) from error
    except AnybitError:
        raise
    except (ValueError, TypeError, RuntimeError, LookupError, AttributeError, re.error) as error:
        raise _misfit(adapter, " ".join(str(error).split())[:300]) from error
    for name, each in tuned.named_parameters():
        if each.is_meta:
            raise _misfit(adapter, f"it lacks {name}")
    for key in report.unexpected_keys:
        if not _SECOND_COPY.search(key):
            raise _misfit(adapter, f"the model has no place for {key}")
    return tuned.to(model.device, torch.float32).eval()


def merge_and_unload(tuned: Any) -> Any:
    """PEFT's, which on a float model would let an update to the head reach a tied embedding."""
    if has_quantized_layers(tuned):
        return tuned.merge_and_unload()
    with using_internals("merge an adapter"):
        from anybit.integrations.peft.ties import kept_apart

    with kept_apart(tuned.get_base_model()):
        return tuned.merge_and_unload()


def _read(adapter: Adapter, key: str) -> Tensor:
    if (tensor := adapter.tensors[key]).is_floating_point():
        check_values(tensor, f"{key} in {adapter.folder}")
    elif not key.endswith("num_batches_tracked"):
        adapter.floats(key)  # which refuses it
    return tensor


def _write_base_weights(tuned: Any, tensors: dict[str, Tensor]) -> None:
    """Takes the model's own weights out of `tensors`, such as an embedding that was resized.

    Loading them as PEFT does would round them to a quantized layer's grid, or untie them.
    """
    weights = dict(tuned.named_parameters(remove_duplicate=False))
    written: list[tuple[Tensor, Tensor]] = []
    for key in [each for each in tensors if each in weights]:
        weight, values = weights[key], tensors.pop(key)
        check_shape(key, values.shape, weight.shape)
        earlier = next((each for old, each in written if old is weight), None)
        if earlier is not None and earlier.equal(values):
            continue
        if not isinstance(weight, QuantizedTensor):
            new = values.to(weight, copy=True)
        elif len(rows := differing_rows(weight, values)):
            new = with_rows(weight, rows, values[rows.cpu()])
        else:
            new = weight.detach()
        shared = nn.Parameter(new, requires_grad=False)
        # If it holds two values for tied layers, they were not tied in training.
        owners = [key] if earlier is not None else [n for n in weights if weights[n] is weight]
        for name in owners:
            layer, _, own = name.rpartition(".")
            setattr(tuned.get_submodule(layer), own, shared)
        written.append((weight, values))


def _misfit(adapter: Adapter, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter in {adapter.folder} does not fit this model: {reason.rstrip('.')}. Name the "
        "model that it was trained on."
    )
