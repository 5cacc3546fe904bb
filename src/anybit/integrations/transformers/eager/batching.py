"""Decodes several sequences in one pass over the weights, with the bits that each gets alone.

Our CPU kernels ignore the batch. Whatever may not, such as attention and float products, runs a
row at a time, on each sequence's own cache.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import CausalLMOutput

from anybit.errors import AnybitError
from anybit.integrations.transformers.eager.generation import Generation, running
from anybit.integrations.transformers.eager.modules import twin
from anybit.integrations.transformers.eager.traits import Traits
from anybit.tensor import QuantizedTensor

_ATTENTION = "anybit_rows"
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_TRIAL_PROMPTS = ([8], [9, 10, 11], [12, 13])


class _Rows:
    """Stands in for the cache. A model that asks it for more than `update` cannot be batched."""

    def __init__(self, caches: list[Any]) -> None:
        self._caches = caches
        self.given: tuple[Tensor, Tensor] | None = None
        self.whole: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        rows = zip(self._caches, keys.split(1), values.split(1), strict=True)
        self.whole = [cache.update(key, value, layer) for cache, key, value in rows]
        self.given = keys, values
        return self.given


_rows: ContextVar[_Rows] = ContextVar("rows")


class BatchedDecoder:
    def __init__(self, module: Any) -> None:
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        self._module = twin(module)
        self._module.config._attn_implementation = _ATTENTION
        for layer in self._module.modules():
            is_float = isinstance(layer, nn.Linear) and not isinstance(
                layer.weight, QuantizedTensor
            )
            # torch computes the last few elements of a tensor with other code than the rest.
            if is_float or type(layer).__module__ in _ACTIVATIONS:
                layer.forward = partial(_by_rows, layer.forward)

    def decode(self, generations: Sequence[Generation]) -> list[Tensor]:
        """As `finish` does for each, which must lack only its last token."""
        rows = _Rows([each.cache for each in generations])
        earlier = _rows.set(rows)
        try:
            logits = self._module(
                input_ids=torch.cat([each.ids[:, -1:] for each in generations]),
                position_ids=torch.cat(
                    [each.inputs["position_ids"][:, -1:] for each in generations]
                ),
                cache=rows,
                use_cache=True,
                return_dict=True,
            ).logits
        finally:
            _rows.reset(earlier)
        outputs = (CausalLMOutput(logits=each) for each in logits.split(1))
        return [each.accept(own) for each, own in zip(generations, outputs, strict=True)]


def batched_decoder(module: Any, traits: Traits) -> BatchedDecoder | None:
    """For a dense model of full attention, with no adapter, if a trial gives the same bits."""
    matrices_are_plain = all(
        isinstance(layer, nn.Linear | nn.Embedding) or each.dim() < 2
        for layer in module.modules()
        for each in layer.parameters(recurse=False)
    )
    if (
        traits.reads_whole
        or traits.needs_snapshots
        or traits.short_context < traits.context
        or not matrices_are_plain
        or any("expert" in name or "lora_" in name for name, _ in module.named_modules())
    ):
        return None
    try:
        with running():
            decoder = BatchedDecoder(module)
            together = decoder.decode(_trial(module))
            alone = [each.finish() for each in _trial(module)]
    except AnybitError:
        return None
    return decoder if all(map(torch.equal, together, alone)) else None


def _trial(module: Any) -> list[Generation]:
    generations = []
    for prompt in _TRIAL_PROMPTS:
        ids = torch.tensor([prompt])
        generations.append(each := Generation(module, ids, torch.ones_like(ids), 2))
        each.finish()
        each.append(prompt[:1])
    return generations


def _attend(
    layer: Any, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    rows = _rows.get()
    given = rows.given or (None, None)
    if keys is not given[0] or values is not given[1] or attention_mask is not None:
        raise ValueError("this attention does more than read its cache")
    outputs = [
        sdpa_attention_forward(layer, own, *whole, None, **options)[0]
        for own, whole in zip(query.split(1), rows.whole, strict=True)
    ]
    return torch.cat(outputs), None


def _by_rows(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([forward(each) for each in x.split(1)])
