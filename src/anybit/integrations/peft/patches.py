"""What PEFT must do otherwise for a quantized model, and has no hook for.

Each wrapper leaves other models as they were, and imports PEFT's classes only for a quantized one.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from anybit.formats.state import SPEC_SUFFIX, from_state, possible_keys
from anybit.integrations.peft.wrapping import around, require, using_internals
from anybit.nn import Experts
from anybit.nn.convert import convert_tied_heads, has_quantized_layers, to_float
from anybit.nn.experts import has_experts
from anybit.tensor import QuantizedTensor

Call = Callable[..., Any]

_LAYERS = "adapt a quantized model"
_EXPERTS = "adapt quantized experts"
_TUNERS = "peft.tuners.tuners_utils"
_CONVERSION = "peft.utils.transformers_weight_conversion"


def _is_ours(model: nn.Module) -> bool:
    """Whether it is quantized. Each wrapper asks, so that any of them reports a missing one."""
    if not has_quantized_layers(model):
        return False
    require(_LAYERS)
    if has_experts(model):
        require(_EXPERTS)
    return True


@around(_LAYERS, _TUNERS, "BaseTuner.inject_adapter")
def _use_own_layers(call: Call, self: Any, model: nn.Module, adapter_name: str) -> Any:
    if not _is_ours(model):
        return call()
    with using_internals(_LAYERS):
        from anybit.integrations.peft import experts, layers

        is_fused = experts.targets_fused(self.peft_config[adapter_name], model)
    convert_tied_heads(model)
    with experts.shown_as_fused(model) if is_fused else nullcontext():
        result = call()
    with using_internals(_LAYERS):
        layers.use_own_classes(model)
    return result


@around(_LAYERS, _TUNERS, "BaseTuner.merge_and_unload")
def _merge_exactly(call: Call, self: Any) -> Any:
    if not _is_ours(self):
        return call()
    with using_internals(_LAYERS):
        from anybit.integrations.peft import layers, ties

        model = self.model
    with ties.kept_apart(model), layers.other_methods_in_float(model):
        return call()


@around(_LAYERS, "peft.utils.other", "ModulesToSaveWrapper.update")
def _train_copies_in_float(call: Call, self: Any) -> Any:
    """A quantized copy would require a gradient, and never get one."""
    result = call()
    if _is_ours(self):
        with using_internals(_LAYERS):
            to_float(self.modules_to_save)
    return result


@around(_LAYERS, "peft.peft_model", "get_peft_model_state_dict")
def _save_embeddings_in_float(call: Call, model: nn.Module) -> Any:
    """So that the adapter also loads on the float model."""
    state = call()
    if not _is_ours(model):
        return state
    for key in [each.removesuffix(SPEC_SUFFIX) for each in state if each.endswith("weight_spec")]:
        weight = QuantizedTensor._from_parts(
            *from_state(key, state), torch.float32, state[key].device
        )
        state = {name: each for name, each in state.items() if name not in possible_keys(key)}
        state[key] = weight.dequantize()
    return state


@around(_EXPERTS, _CONVERSION, "convert_peft_config_for_transformers")
def _target_single_experts(call: Call, peft_config: Any, model: nn.Module) -> Any:
    """Given the experts' layers by name, PEFT would aim at fused parameters, and find none."""
    if not (_is_ours(model) and has_experts(model)):
        return call()
    with using_internals(_EXPERTS):
        from anybit.integrations.peft import experts

    with experts.targeting_single_experts(peft_config, model):
        return call()


@around(_EXPERTS, _CONVERSION, "convert_peft_adapter_state_dict_for_transformers")
def _load_single_experts(call: Call, model: nn.Module, adapter_state_dict: dict[str, Any]) -> Any:
    """PEFT would fuse their adapters."""
    if not _is_ours(model):
        return call()
    owners = tuple(f"{name}." for name, each in model.named_modules() if isinstance(each, Experts))
    kept = {key: each for key, each in adapter_state_dict.items() if key.startswith(owners)}
    rest = {key: each for key, each in adapter_state_dict.items() if key not in kept}
    return call(adapter_state_dict=rest) | kept
