"""A language model's cross-entropy, with only a few tokens' logits in memory at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anybit.errors import InputError
from anybit.finetune.data import IGNORED

_LOGITS_AT_ONCE = {"cpu": 2**23}  # other devices take _MOST_LOGITS
_MOST_LOGITS = 2**26


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits are computed only one time."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, labels: Tensor, logits: Callable[[Tensor], Tensor], size: int
    ) -> Tensor:
        total, gradient = hidden.new_zeros((), dtype=torch.float32), torch.zeros_like(hidden)
        for start in range(0, len(hidden), size):
            some = slice(start, start + size)
            chunk = hidden[some].detach().requires_grad_(hidden.requires_grad)
            with torch.enable_grad():
                loss = functional.cross_entropy(logits(chunk), labels[some], reduction="sum")
            if chunk.requires_grad:
                (gradient[some],) = torch.autograd.grad(loss, chunk)
            total += loss.detach()
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * factor, None, None, None


class ChunkedLoss(nn.Module):
    """Around a causal model whose head is frozen."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._is_checked = model, False
        config = model.config.get_text_config()
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._scale = getattr(config, "logit_scale", None) or 1
        self._scale /= getattr(config, "logits_scaling", None) or 1

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        """The sum over the labels, [batch, tokens], that are not IGNORED."""
        inputs: list[Tensor] = []

        def keep_input(head: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            inputs.append(given[0])
            return given[0][:1, -1:].detach()

        with self.model.get_output_embeddings().register_forward_pre_hook(keep_input):
            last = self.model(input_ids=ids, use_cache=False).logits
        if not self._is_checked:
            self._check(inputs, ids, last)
        is_learned = labels != IGNORED
        size = max(16, _LOGITS_AT_ONCE.get(ids.device.type, _MOST_LOGITS) // last.shape[-1])
        hidden = inputs[0][is_learned]
        return _Chunked.apply(hidden, labels[is_learned], self._logits, size)  # type: ignore[no-any-return, no-untyped-call]

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.get_output_embeddings()(hidden).float()
        logits = logits if self._scale == 1 else logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits

    @torch.no_grad()
    def _check(self, inputs: list[Tensor], ids: Tensor, last: Tensor) -> None:
        """That the model does to its head's output what we do."""
        is_plain = len(inputs) == 1 and inputs[0].shape[:-1] == ids.shape
        ours = self._logits(inputs[0][:1, -1:]) if is_plain else None
        if ours is None or ours.shape != last.shape or (ours - last).norm() > 0.02 * ours.norm():
            raise InputError(
                f"The {self.model.config.model_type} model makes its logits in a way that "
                "finetune does not know. Train it with PEFT and Transformers' Trainer."
            )
        self._is_checked = True
