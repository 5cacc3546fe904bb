"""What PEFT must do otherwise for a quantized model, and has no hook for.

Each wrapper leaves other models as they were.
"""

from functools import wraps
from typing import Any

from peft.tuners import lora
from peft.utils import transformers_weight_conversion as conversion
from peft.utils.other import ModulesToSaveWrapper

from anybit.hf.lora import Linear as ShortLora
from anybit.nn import Experts, Linear
from anybit.nn.convert import to_float

_dispatch = vars(lora.model)["dispatch_default"]
_update: Any = ModulesToSaveWrapper.update
_convert = conversion.convert_peft_adapter_state_dict_for_transformers


@wraps(_dispatch)
def _dispatch_short_lora(target: Any, *args: Any, **kwargs: Any) -> Any:
    layer = _dispatch(target, *args, **kwargs)
    if type(layer) is lora.Linear and isinstance(target, Linear):
        layer.__class__ = ShortLora
    return layer


@wraps(_update)
def _update_in_float(self: Any, *args: Any, **kwargs: Any) -> None:
    """A quantized copy in `modules_to_save` would require a gradient, and never get one."""
    _update(self, *args, **kwargs)
    to_float(self.modules_to_save)


@wraps(_convert)
def _convert_all_but_experts(
    model: Any, peft_config: Any, adapter_state_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """PEFT would fuse the adapters of single experts, which we keep apart."""
    owners = tuple(f"{name}." for name, each in model.named_modules() if isinstance(each, Experts))
    kept = {key: each for key, each in adapter_state_dict.items() if key.startswith(owners)}
    rest = {key: each for key, each in adapter_state_dict.items() if key not in kept}
    return _convert(model, peft_config, rest, *args, **kwargs) | kept


vars(lora.model)["dispatch_default"] = _dispatch_short_lora
ModulesToSaveWrapper.update = _update_in_float  # type: ignore[method-assign]
conversion.convert_peft_adapter_state_dict_for_transformers = _convert_all_but_experts
