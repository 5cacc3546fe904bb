"""What PEFT must do otherwise for a quantized model, and has no hook for.

Each wrapper leaves other models as they were.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from peft import peft_model
from peft.tuners import lora
from peft.utils import transformers_weight_conversion as conversion
from peft.utils.other import ModulesToSaveWrapper

from anybit.errors import InputError
from anybit.formats.state import SPEC_SUFFIX, from_state, possible_keys
from anybit.integrations.peft.lora import Linear as ShortLora
from anybit.integrations.transformers.experts import MIXTRAL_LAYERS
from anybit.nn import Experts, Linear
from anybit.nn.convert import to_float
from anybit.nn.experts import has_experts
from anybit.tensor import QuantizedTensor

_FUSED = ("gate_up_proj", "up_proj", "down_proj")


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The wrapper gets the original as its first argument."""
    original = getattr(owner, name)

    def install(wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))

    return install


@_around(lora.model, "dispatch_default")
def _use_short_lora(original: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    layer = original(target, *args, **kwargs)
    if type(layer) is lora.Linear and type(target) is Linear:
        layer.__class__ = ShortLora
    return layer


@_around(ModulesToSaveWrapper, "update")
def _train_copies_in_float(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """A quantized copy would require a gradient, and never get one."""
    original(self, *args, **kwargs)
    to_float(self.modules_to_save)


@_around(peft_model, "get_peft_model_state_dict")
def _save_embeddings_in_float(original: Any, *args: Any, **kwargs: Any) -> Any:
    """So that the adapter also loads on the float model."""
    state = original(*args, **kwargs)
    for key in [each.removesuffix(SPEC_SUFFIX) for each in state if each.endswith("weight_spec")]:
        weight = QuantizedTensor._from_parts(
            *from_state(key, state), torch.float32, state[key].device
        )
        state = {name: each for name, each in state.items() if name not in possible_keys(key)}
        state[key] = weight.dequantize()
    return state


@_around(conversion, "convert_peft_config_for_transformers")
def _target_single_experts(
    original: Any, peft_config: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """PEFT would aim at the fused parameters, and go on without them."""
    if not (isinstance(peft_config, lora.LoraConfig) and has_experts(model)):
        return original(peft_config, model, *args, **kwargs)  # type: ignore[no-any-return]
    left = [name for name, _ in model.named_parameters()]
    for name in peft_config.target_parameters or ():
        if name.endswith(_FUSED) and not any(each.endswith(name) for each in left):
            raise InputError(
                f"The adapter targets the fused experts' {name}, which quantizing has turned into "
                "a layer for each expert. Name gate_proj, up_proj and down_proj in target_modules, "
                "or leave the experts in float with skip=['experts']."
            )
    if isinstance(names := peft_config.target_modules, list | set):
        present = {name.rpartition(".")[2] for name, _ in model.named_modules()}
        renamed = {each if each in present else MIXTRAL_LAYERS.get(each, each) for each in names}
        vars(peft_config)["target_modules"] = renamed
    original(peft_config, model, *args, **kwargs)
    if not any(each.endswith(_FUSED) for each in left):
        kept = [each for each in peft_config.target_parameters or () if not each.endswith(_FUSED)]
        peft_config.target_parameters = kept or None
        for patterns in (peft_config.rank_pattern, peft_config.alpha_pattern):
            (patterns or {}).pop(r".*\.gate_up_proj", None)


@_around(conversion, "convert_peft_adapter_state_dict_for_transformers")
def _load_single_experts(
    original: Any,
    model: Any,
    peft_config: Any,
    adapter_state_dict: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PEFT would fuse their adapters."""
    owners = tuple(f"{name}." for name, each in model.named_modules() if isinstance(each, Experts))
    kept = {key: each for key, each in adapter_state_dict.items() if key.startswith(owners)}
    rest = {key: each for key, each in adapter_state_dict.items() if key not in kept}
    return original(model, peft_config, rest, *args, **kwargs) | kept
