"""How PEFT's layers merge into a quantized one: the codes stay, and the update goes beside them."""

from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from anybit.nn.convert import set_weight
from anybit.tensor import QuantizedTensor
from anybit.tensor.fit import check_values
from anybit.tensor.random_rounding import round_at_random
from anybit.tensor.update import float_values, with_rows, with_update


class _Merge:
    """Goes before one of PEFT's layers, whose base has one matrix."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    _unmerged: Tensor | None = None  # in main memory, while adapters are merged

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        base = self.get_base_layer()
        is_coarse = isinstance(base.weight, QuantizedTensor) or base.weight.itemsize < 4
        if base.weight.is_meta or not (is_coarse or self._unmerged is not None):
            super().merge(safe_merge, adapter_names)  # type: ignore[misc]
            return
        own: Any = self
        for name in filter(self._has_adapter, check_adapters_to_merge(own, adapter_names)):
            before = base.weight
            unmerged = before.detach().cpu() if self._unmerged is None else self._unmerged
            with torch.no_grad():
                if (merged := self._merged_weight(name, before, unmerged)) is None:
                    self._merge_in_float(name, safe_merge)
                else:
                    set_weight(base, merged)
                    self._move_bias(name, 1)
                    self.merged_adapters.append(name)
            self._unmerged = unmerged

    def unmerge(self) -> None:
        if self._unmerged is None:
            super().unmerge()  # type: ignore[misc]
            return
        base = self.get_base_layer()
        set_weight(base, self._unmerged.to(base.weight.device, base.weight.dtype))
        self._unmerged = None
        while self.merged_adapters:
            self._move_bias(self.merged_adapters.pop(), -1)

    def _merge_in_float(self, name: str, safe_merge: bool) -> None:
        base = self.get_base_layer()
        before = base.weight
        set_weight(base, float_values(before).to(before.dtype, copy=True))
        try:
            super().merge(safe_merge, [name])  # type: ignore[misc]
        except BaseException:
            base.weight = before
            raise

    def _has_adapter(self, name: str) -> bool:
        return name in self.r

    def _merged_weight(self, name: str, weight: Tensor, unmerged: Tensor) -> Tensor | None:
        """None for a variant of LoRA that only PEFT can merge."""
        raise NotImplementedError

    def _move_bias(self, name: str, sign: int) -> None:
        pass

    def _dora_gains(self, name: str, tuned: Tensor, dim: int) -> Tensor:
        """A row of zeros stays so, where PEFT would divide by zero."""
        magnitudes: Tensor = self.lora_magnitude_vector[name].weight.detach().to(tuned)
        check_values(magnitudes, "The adapter")
        return torch.nan_to_num(magnitudes / tuned.norm(dim=dim), 0, 0, 0)


class LinearMerge(_Merge):
    def _merged_weight(self, name: str, weight: Tensor, unmerged: Tensor) -> Tensor | None:
        if name in self.lora_variant and not self.use_dora[name]:
            return None
        if self.lora_bias[name] and self.get_base_layer().bias is None:
            return None  # which PEFT refuses
        up = self.lora_B[name].weight.float() * self.scaling[name]
        down = self.lora_A[name].weight.float()
        if not self.use_dora[name]:
            return with_update(weight, up, down)
        tuned = float_values(unmerged).to(up.device) + up @ down
        return with_update(weight, up, down, self._dora_gains(name, tuned, 1))

    def _move_bias(self, name: str, sign: int) -> None:
        if self.lora_bias[name]:
            bias = self.get_base_layer().bias
            bias.data += sign * self.scaling[name] * self.lora_B[name].bias.detach().to(bias)


class EmbeddingMerge(_Merge):
    def _merged_weight(self, name: str, weight: Tensor, unmerged: Tensor) -> Tensor | None:
        if name in self.lora_variant and not self.use_dora[name]:
            return None
        up = self.lora_embedding_A[name].float().T * self.scaling[name]
        down = self.lora_embedding_B[name].float().T
        merged = with_update(weight, up, down)
        if not self.use_dora[name]:
            return merged
        # Here DoRA scales the columns, which no format does.
        gains = self._dora_gains(name, float_values(unmerged).to(up.device) + up @ down, 0)
        return round_at_random(float_values(merged) * gains, weight.dtype)


class TokensMerge(_Merge):
    def _has_adapter(self, name: str) -> bool:
        return name in self.trainable_tokens_delta

    def _merged_weight(self, name: str, weight: Tensor, unmerged: Tensor) -> Tensor:
        self._check_overlapping_tokens([name])
        places = {token: place for place, token in enumerate(self.token_indices[name])}
        values = self.trainable_tokens_delta[name][list(places.values())]
        return with_rows(weight, torch.tensor(list(places)) % len(weight), values)
