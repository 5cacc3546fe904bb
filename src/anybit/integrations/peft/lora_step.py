"""A quantized layer and its LoRA update as one node of the autograd graph."""

from typing import Any

import torch
from torch import Tensor, nn

from anybit import ops
from anybit.nn import Linear
from anybit.tensor import QuantizedTensor


class _Gradients(torch.autograd.Function):
    """Saves what the gradients need. Its first output has only the shape of the layer's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, down: Tensor, up: Tensor, scale: float,
        base: Any,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        source, weight = x if dropped is None else dropped, base.weight
        narrow = source @ down.T
        ctx.save_for_backward(source, narrow, down, up, weight._packed)
        ctx.mark_non_differentiable(narrow)
        ctx.set_materialize_grads(False)
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        ctx.spec, ctx.exact = weight._spec_json, base.activations == "float"
        return x.new_empty_strided((len(x), len(up)), (0, 0)), narrow

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        source, narrow, down, up, packed = ctx.saved_tensors
        wants_x, wants_dropped, wants_down, wants_up, *_rest = ctx.needs_input_grad
        if is_differentiated := torch.is_grad_enabled():
            narrow = source @ down.T
        grad_narrow = grad @ up * ctx.scale
        grad_x = ops.linear_transposed(grad, packed, ctx.spec, ctx.exact) if wants_x else None
        if grad_x is not None and not ctx.has_dropout:
            grad_x = (grad_x.clone() if is_differentiated else grad_x).addmm_(grad_narrow, down)
        return (
            grad_x,
            grad_narrow @ down if wants_dropped else None,
            grad_narrow.T @ source if wants_down else None,
            grad.T @ narrow * ctx.scale if wants_up else None,
            None,
            None,
        )


def fits(x: Tensor, base: nn.Module, down: nn.Module, up: nn.Module) -> bool:
    """Whether this is eager training of the adapter alone, in one dtype."""
    return (
        torch.is_grad_enabled()
        and not ops.is_transformed()
        and not torch._C._is_any_autocast_enabled()
        and type(x) is Tensor
        and type(base) is Linear
        and isinstance(base.weight, QuantizedTensor)
        and (base.bias is None or not base.bias.requires_grad)
        and type(down) is nn.Linear
        and down.bias is None
        and type(down.weight) is nn.Parameter
        and x.dtype == down.weight.dtype == up.get_parameter("weight").dtype
    )


def adapted(
    x: Tensor, dropped: Tensor, base: nn.Module, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    """`base(x) + scale * dropped @ down.T @ up.T`, for x of [tokens, cols].

    The product comes after all is saved. Gradient checkpointing stops its second pass at the last
    saved tensor, so it never repeats a block's last product.
    """
    y: Tensor
    y, narrow = _Gradients.apply(x, None if dropped is x else dropped, down, up, scale, base)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        y.data = base(x).addmm_(narrow, up.T, alpha=scale)
    return y
