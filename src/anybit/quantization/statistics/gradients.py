"""Runs a model forward and back, for the gradient at each target's output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anybit.backends.cpu.memory import release_freed_memory
from anybit.errors import InputError, first_line
from anybit.quantization.plan import Target
from anybit.quantization.statistics.blockwise import find_blocks
from anybit.quantization.statistics.float32 import Float32Run, raise_if_accident
from anybit.quantization.statistics.scratch import OffloadedActivations

# Takes what a layer was given ([tokens, cols], or [tokens] of indices), and the [tokens, n]
# gradient at its output.
OnGradient = Callable[[Tensor, Tensor], None]

# Weights. From here, a batch's activations take a gigabyte.
_WORTH_RECOMPUTING = 2**29
# Of layers' inputs. The graph's small nodes pin the gaps that freed activations leave in the heap.
_BYTES_BETWEEN_TRIMS = 2**25


class _Layer(torch.autograd.Function):
    """Keeps no matrix for the gradient: each direction fetches its own when it runs."""

    @staticmethod
    def forward(
        ctx: Any,
        given: Tensor,
        anchor: Tensor,
        compute: Callable[[Tensor], Tensor],
        pass_back: Callable[[Tensor], Tensor] | None,
        on_gradient: OnGradient | None,
    ) -> Tensor:
        ctx.save_for_backward(given.data)  # whose version a later in-place write leaves alone
        ctx.pass_back, ctx.on_gradient = pass_back, on_gradient
        return compute(given).data  # never a view, which the model could not write to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (given,) = ctx.saved_tensors
        flat = given.reshape(-1, given.shape[-1]) if ctx.pass_back else given.flatten().long()
        # No error in a weight shows on a state of zeros, as a padding token's may be. But each norm
        # multiplies its gradient by 1 / sqrt(epsilon), until that drowns all others or overflows.
        if ctx.pass_back and (is_blank := given.any(-1, keepdim=True).logical_not_()).any():
            gradient = gradient.masked_fill(is_blank, 0)
        ctx.on_gradient(flat, gradient.reshape(-1, gradient.shape[-1]))
        passed_on = ctx.pass_back(gradient) if ctx.needs_input_grad[0] else None
        return passed_on, gradient.new_zeros(()), None, None, None


class GradientRun(Float32Run):
    """`pass_back` takes a gradient from a target's output to its input.

    With `offload`, activations wait on disk. In a large model each block runs again on the way
    back, so that only its input is kept.
    """

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        matrix: Callable[[Target], Tensor],
        pass_back: Callable[[Target, Tensor], Tensor],
        offload: bool = False,
    ) -> None:
        super().__init__(model, targets, matrix)
        self._pass_back = pass_back
        # An input of every layer, so that gradients flow though all the weights are frozen.
        self._anchor = torch.zeros((), dtype=torch.float32, device=self.device, requires_grad=True)
        is_large = sum(each.numel() for each in model.parameters()) >= _WORTH_RECOMPUTING
        self._recomputed = find_blocks(model) if is_large else []
        self._offloading = OffloadedActivations() if offload else nullcontext()
        self._frees_activations, self._untrimmed = offload, 0
        # A wide model has room to spare, since its Hessians make the peak.
        widest = max(target.shape[1] for target in targets)
        self._bytes_between_trims = max(_BYTES_BETWEEN_TRIMS, 2 * widest**2)
        self._is_repeating = False

    def on_product(self, target: Target, tokens: int) -> OnGradient:
        """Called as the product runs. What it returns is called if a gradient comes back."""
        raise NotImplementedError

    def on_lookup(self, target: Target) -> OnGradient:
        raise NotImplementedError

    def multiply(self, target: Target, x: Tensor) -> Tensor:
        self._untrimmed += x.nbytes * self._frees_activations
        if self._untrimmed > self._bytes_between_trims:
            self._untrimmed = 0
            release_freed_memory()
        watcher = None if self._is_repeating else self.on_product(target, x.shape[:-1].numel())
        compute, pass_back = partial(super().multiply, target), partial(self._pass_back, target)
        return _Layer.apply(x, self._anchor, compute, pass_back, watcher)  # type: ignore[no-any-return, no-untyped-call]

    def look_up(self, target: Target, indices: Tensor) -> Tensor:
        compute = partial(super().look_up, target)
        return _Layer.apply(indices, self._anchor, compute, None, self.on_lookup(target))  # type: ignore[no-any-return, no-untyped-call]

    def forward(self, batch: Any) -> Any:
        own = [(block, vars(block).get("forward")) for block in self._recomputed]
        for block, _ in own:
            vars(block)["forward"] = partial(self._checkpointed, block.forward)
        try:
            with self._offloading:
                return super().forward(batch)
        finally:
            for block, forward in own:
                vars(block).pop("forward")
                vars(block).update({"forward": forward} if forward else {})

    def backward(self, output: Tensor, gradient: Tensor) -> None:
        try:
            if output.requires_grad:
                with self.evaluating():
                    torch.autograd.grad(output, self._anchor, gradient, allow_unused=True)
        except RuntimeError as error:
            raise_if_accident(error)
            raise InputError(
                f"Gradients cannot pass through this model ({first_line(error)}). Use effort "
                "'fast', with a format in place of bits or size."
            ) from error

    def _checkpointed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint(
            partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), self._repeating()),
        )

    @contextmanager
    def _repeating(self) -> Iterator[None]:
        self._is_repeating = True
        try:
            with self.intercepting(gradients=True):
                yield
        finally:
            self._is_repeating = False
