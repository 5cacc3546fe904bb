"""PEFT's LoRA layer, with a shorter way through its usual case, and its own merge."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from anybit.integrations.peft import lora_step
from anybit.integrations.peft.merging import LinearMerge
from anybit.nn import Linear as QuantizedLinear


class Linear(LinearMerge, lora.Linear):
    """Adds the update into the base's output, where PEFT makes three more tensors of that size."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or x.dim() < 2 or not self._is_plain():
            return super().forward(x, *args, **kwargs)
        (name,) = self.active_adapters
        down: Any = self.lora_A[name]
        up = self.lora_B[name].get_parameter("weight")
        flat = x.flatten(0, -2)
        shape = *x.shape[:-1], len(up)
        if lora_step.fits(flat, self.base_layer, down, self.lora_B[name]):
            dropped, scale = self.lora_dropout[name](flat), self.scaling[name]
            whole = lora_step.adapted(flat, dropped, self.base_layer, down.weight, up, scale)
            return whole.view(shape)
        y: Tensor = self.base_layer(flat)
        narrow = down(self.lora_dropout[name](self._cast_input_dtype(flat, down.weight.dtype)))
        narrow = narrow * self.scaling[name]
        if narrow.dtype == y.dtype:
            y.addmm_(narrow, up.to(y.dtype).T)
        else:
            y = (y + narrow @ up.T).to(y.dtype)
        return y.view(shape)

    def _is_plain(self) -> bool:
        """One adapter of ordinary LoRA, on layers that nothing wraps or watches."""
        names = self.active_adapters
        if self.disable_adapters or self.merged or len(names) != 1 or names[0] not in self.lora_B:
            return False
        up = self.lora_B[names[0]]
        return (
            names[0] not in self.lora_variant
            and type(self.base_layer) is QuantizedLinear
            and type(up) is nn.Linear
            and up.bias is None
            and type(up.weight) is nn.Parameter
            and not any(
                each._forward_hooks or each._forward_pre_hooks or each._backward_hooks
                for each in (up, self.lora_A[names[0]], self.base_layer)
            )
        )
