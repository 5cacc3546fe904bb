"""Linear and Embedding with a quantized weight."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anybit.errors import AnybitError, InputError
from anybit.formats.state import SPEC_SUFFIX, from_state, part_key, possible_keys
from anybit.tensor import QuantizedTensor, embedding, linear, quantize_tensor

# For each state dict being built: where each weight went, so that tied ones share their entries.
_saved_keys = WeakIdKeyDictionary()
# For the codes in a state dict being assigned: their packed form, so that tied layers share it.
_assigned = WeakIdKeyDictionary()


class _QuantizedLayer(nn.Module):
    """Stores `weight` in the checkpoint's layout. A float Parameter assigned to it stays float."""

    weight: Tensor

    @property
    def _was_transposed(self) -> bool:
        """A float checkpoint holds the weight of what was GPT-2's Conv1D as [in, out]."""
        return "_transposed_class" in vars(self)

    def extra_repr(self) -> str:
        if not isinstance(self.weight, QuantizedTensor):
            return super().extra_repr()
        return (
            f"{super().extra_repr()}, format={self.weight.format}, "
            f"group_size={self.weight.group_size}"
        )

    def _warn_if_trained(self, weight: Tensor) -> None:
        if (
            self.training
            and not torch.compiler.is_compiling()
            and torch.is_grad_enabled()
            and weight.requires_grad
        ):
            warnings.warn(
                "A quantized weight gets no gradient, though this one requires it. To train a "
                "layer, leave it in float with QuantConfig(skip=...).",
                stacklevel=2,
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        weight = self.weight
        if not isinstance(weight, QuantizedTensor):
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
        # torch would swap the tensors, which it refuses once a compiled graph has seen them.
        with torch.no_grad():
            moved = fn(weight)
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._set_weight(weight, moved)
        return self

    def _set_weight(self, old: QuantizedTensor, new: Tensor) -> None:
        """In place where torch allows it, so that tied layers stay tied."""
        if new is not old and not torch._has_compatible_shallow_copy_type(old, new):
            self.weight = nn.Parameter(new, requires_grad=False)
            return
        if new is not old:
            old.data = new
        self._parameters["weight"] = old  # type: ignore[assignment]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        key = prefix + "weight"
        if keep_vars:
            return
        if not isinstance(self.weight, QuantizedTensor):
            if self._was_transposed:
                destination[key] = destination[key].T.contiguous()
            return
        try:
            first = _saved_keys.setdefault(destination, {}).setdefault(id(self.weight), key)
        except TypeError:  # the caller's own plain dict
            first = key
        if first == key or first + SPEC_SUFFIX not in destination:
            destination.update(self.weight._state(key))
            return
        for source, target in zip(possible_keys(first), possible_keys(key), strict=True):
            if source in destination:
                destination[target] = destination[source]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, weight = prefix + "weight", self.weight
        assign = local_metadata.get("assign_to_params_buffers", False)
        value = state_dict.get(key)
        is_packed = isinstance(value, Tensor) and not value.is_floating_point()
        if is_packed or key + SPEC_SUFFIX in state_dict:
            try:
                spec, parts = from_state(key, state_dict)
            except AnybitError as error:
                error_msgs.append(str(error))
                return
            device = parts["codes"].device if assign else weight.device
            loaded = QuantizedTensor._from_parts(spec, parts, weight.dtype, device)
            if assign:
                earlier = _assigned.setdefault(parts["codes"], loaded._packed)
                if not earlier.is_meta and torch.equal(earlier, loaded._packed):
                    loaded._packed = earlier
            elif (
                isinstance(weight, QuantizedTensor)
                and loaded.shape == weight.shape
                and spec != weight._spec
            ):
                self._set_weight(weight, loaded)  # takes the stored format, with no second rounding
            used = {key + SPEC_SUFFIX, *(part_key(key, name) for name in parts)}
            state_dict = {name: each for name, each in state_dict.items() if name not in used}
            state_dict[key] = loaded
        elif isinstance(value, Tensor) and self._was_transposed:
            if not isinstance(value, QuantizedTensor):
                state_dict = state_dict | {key: value.t()}
        elif value is None and strict and isinstance(weight, QuantizedTensor):
            others = [part_key(key, name) for name in weight._spec.parts if name != "codes"]
            missing_keys += [*others, key + SPEC_SUFFIX]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _quantized(weight: Tensor, format: str, group_size: int | None, offsets: bool) -> nn.Parameter:
    return nn.Parameter(quantize_tensor(weight, format, group_size, offsets=offsets), False)


class Linear(_QuantizedLayer, nn.Linear):
    """`nn.Linear` with a frozen, quantized weight. `activations` is as in `anybit.linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "any4",
        group_size: int | None = 32,
        offsets: bool = False,
        activations: str = "int8",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.weight = _quantized(self.weight, format, group_size, offsets)
        self.activations = activations

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, QuantizedTensor):
            self._warn_if_trained(weight)
            return linear(input, weight, self.bias, activations=self.activations)
        return super().forward(input)


class Embedding(_QuantizedLayer, nn.Embedding):
    """`nn.Embedding` with a frozen, quantized weight."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *args: Any,
        format: str = "int6",
        group_size: int | None = 32,
        offsets: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, *args, **kwargs)
        if self.max_norm is not None:
            raise InputError("max_norm rewrites the weight at each lookup. Use torch's Embedding.")
        self.weight = _quantized(self.weight, format, group_size, offsets)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, QuantizedTensor):
            self._warn_if_trained(weight)
            return embedding(input, weight)
        return super().forward(input)


def set_activations(model: nn.Module, activations: str) -> None:
    for layer in model.modules():
        if isinstance(layer, Linear):
            layer.activations = activations
