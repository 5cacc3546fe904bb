"""A mixture's experts as a layer for each matrix, in place of Transformers' fused parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anybit.errors import InputError
from anybit.nn.convert import mixed_class
from anybit.nn.layers import Linear
from anybit.tensor import QuantizedTensor
from anybit.tensor.quantized import linear_grouped


class FusedUpdate(NamedTuple):
    """LoRA on a fused parameter, such as "gate_up_proj": expert e gains `up[e] @ down[e]`."""

    parameter: str
    up: Tensor  # [experts, outputs, rank], with gate and up rows arranged as the model fuses them
    down: Tensor  # [experts, rank, inputs]


class Experts(nn.Module):
    """What quantizing makes of fused experts. Expert 3 is the child "3", with the layers
    `gate_proj` (if it is gated), `up_proj` and `down_proj`. Biases stay fused."""

    def __init__(self) -> None:
        raise InputError("Experts come from quantizing a mixture: use anybit.quantize.")

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        updates: Sequence[FusedUpdate] = (),
    ) -> Tensor:
        """hidden_states: [tokens, hidden]; the others: [tokens, experts for each token]."""
        own: Any = self  # the model's class brings the activation and the biases
        if not top_k_index.numel():
            return torch.zeros_like(hidden_states)
        choices, order = top_k_index.flatten().sort(stable=True)
        chosen, counts = torch.stack(choices.unique_consecutive(return_counts=True)).tolist()

        def project(name: str, x: Tensor) -> Tensor:
            return _project([getattr(self._modules[str(each)], name) for each in chosen], x, counts)

        def fused(name: str, x: Tensor, y: Tensor) -> Tensor:
            """Adds its updates and its bias to y, the product of x and the fused parameter."""
            for _, up, down in (each for each in updates if each.parameter == name):
                runs = zip(x.to(up.dtype).split(counts), down[chosen], up[chosen], strict=True)
                y = y + torch.cat([run @ first.T @ second.T for run, first, second in runs]).to(y)
            return y + getattr(own, f"{name}_bias")[choices] if own.has_bias else y

        x = hidden_states[order // top_k_index.shape[-1]]
        if own.has_gate:
            halves = project("gate_proj", x), project("up_proj", x)
            y = torch.cat(halves, -1) if own.is_concatenated else torch.stack(halves, -1).flatten(1)
            x = own._apply_gate(fused("gate_up_proj", x, y))
        else:
            x = own.act_fn(fused("up_proj", x, project("up_proj", x)))
        y = fused("down_proj", x, project("down_proj", x))
        if getattr(own, "has_post_expert_norm", False):
            y = own._apply_post_expert_norm(y, choices)
        y = y[order.argsort()].view(*top_k_index.shape, -1)
        return (y * top_k_weights.view(*top_k_index.shape, 1)).sum(1).to(hidden_states.dtype)


def _project(layers: list[Any], x: Tensor, counts: list[int]) -> Tensor:
    """One grouped multiply, unless an adapter, a hook or a float weight needs its layer called."""
    if x.dtype is not torch.float64 and all(
        type(each) is Linear
        and isinstance(each.weight, QuantizedTensor)
        and each.activations == layers[0].activations
        and not (each._forward_hooks or each._forward_pre_hooks)
        for each in layers
    ):
        return linear_grouped(x, [each.weight for each in layers], counts, layers[0].activations)
    return torch.cat([layer(run) for layer, run in zip(layers, x.split(counts), strict=True)])


def has_experts(model: nn.Module) -> bool:
    return any(isinstance(each, Experts) for each in model.modules())


def fused_names(module: nn.Module) -> tuple[str, ...]:
    """Of the 3-D parameters of a module with Transformers' interface for experts, or none."""
    if not {"has_gate", "has_bias", "is_transposed", "is_concatenated"} <= vars(module).keys():
        return ()
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    found = (module._parameters.get(name) for name in names)
    return names if all(each is not None and each.dim() == 3 for each in found) else ()


def fused_stand_ins(experts: Any) -> dict[str, Tensor]:
    """Zeros that take no memory, with the names and shapes that the fused parameters had."""
    first, stand_ins = experts.get_submodule("0"), {}
    count = sum(name.isdigit() for name, _ in experts.named_children())
    for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
        weight = getattr(first, name.removeprefix("gate_")).weight
        shape = len(weight) * (2 if name == "gate_up_proj" else 1), weight.shape[1]
        zero = torch.zeros((), dtype=torch.float32, device=weight.device)
        stand_ins[name] = zero.expand(count, *(shape[::-1] if experts.is_transposed else shape))
    return stand_ins


def expert_matrices(module: nn.Module, name: str, fused: Tensor, index: int) -> dict[str, Tensor]:
    """One expert's [rows, cols] views of the parameter `name`, by the names of their layers."""
    matrix = fused[index].T if module.is_transposed else fused[index]
    if name != "gate_up_proj":
        return {name: matrix}
    gate, up = matrix.chunk(2) if module.is_concatenated else (matrix[::2], matrix[1::2])
    return {"gate_proj": gate, "up_proj": up}


class Separation:
    """Turns a module of fused experts into `Experts` in place. Its weights are views at first."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._parameters = module, dict(module._parameters)
        self._class: type = type(module)
        self.layers: dict[str, nn.Linear] = {}
        for name in fused_names(module):
            fused = module.get_parameter(name)
            for index in range(len(fused)):
                expert = module._modules.setdefault(str(index), nn.Module().train(module.training))
                for own, matrix in expert_matrices(module, name, fused.detach(), index).items():
                    layer = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
                    layer.weight = nn.Parameter(matrix, fused.requires_grad)
                    setattr(expert, own, layer.train(module.training))
                    self.layers[f"{index}.{own}"] = layer
            del module._parameters[name]
        module.__class__ = mixed_class(Experts, self._class)

    def undo(self) -> None:
        for index in {name.partition(".")[0] for name in self.layers}:
            del self.module._modules[index]
        self.module._parameters, self.module.__class__ = self._parameters, self._class

    def own_floats(self, quantized: set[nn.Module]) -> None:
        """Copies the weights that stay in float, so that the fused ones can be freed."""
        for layer in set(self.layers.values()) - quantized:
            copy = layer.weight.detach().clone(memory_format=torch.contiguous_format)
            layer.weight = nn.Parameter(copy, layer.weight.requires_grad)


@contextmanager
def separate_experts(model: nn.Module) -> Iterator[None]:
    """Within the block every expert has layers. They stay only where one of them got quantized."""
    separations = [Separation(each) for each in list(model.modules()) if fused_names(each)]
    try:
        yield
    finally:
        for each in separations:
            if quantized := {own for own in each.module.modules() if isinstance(own, Linear)}:
                each.own_floats(set(quantized))
            else:
                each.undo()
