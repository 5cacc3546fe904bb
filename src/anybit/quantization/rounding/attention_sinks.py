"""Makes the few rows that build and cancel the attention sink exact on a text's first token.

That token's state grows thousands of times larger than any other, and a late layer subtracts it
again. An error of 1% in one such row then swamps the prediction. These rows are far too few for
their layer's Hessian to protect them, but each has a float scale, which can take that error away.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anybit.formats.spec import Parts
from anybit.quantization.plan import ReadParts, Target
from anybit.quantization.statistics.float32 import Float32Run

_MOST_TOKENS = 64
_OUTLYING = 20  # times the layer's median output
_MOST_CHANGE = 0.05


class _Recorder(Float32Run):
    def __init__(self, model: nn.Module, targets: Sequence[Target]) -> None:
        super().__init__(model, targets)
        self.outputs: dict[str, tuple[Tensor, Tensor]] = {}  # the rows, and [tokens, rows]

    def multiply(self, target: Target, x: Tensor) -> Tensor:
        y = super().multiply(target, x)
        sizes = (flat := y.flatten(0, -2)).square().mean(0).sqrt()
        rows = (sizes > _OUTLYING * sizes.median()).nonzero()[:, 0]
        if len(rows) and not any(isinstance(each, nn.Embedding) for each in target.layers.values()):
            self.outputs.setdefault(target.key, (rows, flat[:, rows]))
        return y


class _Matcher(Float32Run):
    """Each layer is corrected as it runs, so that later ones also make up for what is left."""

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        read: ReadParts,
        wanted: dict[str, tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__(model, targets, lambda target: target.as_weight(self.corrected(target)))
        self._read, self._wanted = read, wanted
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}  # the rows, and one for each

    def corrected(self, target: Target) -> Parts:
        parts, factors = self._read(target), self._factors.get(target.key)
        return target.grid.scale_rows(parts, *factors) if factors else parts

    def multiply(self, target: Target, x: Tensor) -> Tensor:
        if target.key in self._wanted:
            rows, wanted = self._wanted.pop(target.key)
            found = super().multiply(target, x).flatten(0, -2)[:, rows]
            if found.shape == wanted.shape:  # or a router chose otherwise
                factors = ((found * wanted).sum(0) / found.square().sum(0)).nan_to_num(1, 1, 1)
                self._factors[target.key] = rows, factors.clamp(1 - _MOST_CHANGE, 1 + _MOST_CHANGE)
        return super().multiply(target, x)


def match_sinks(
    model: nn.Module, targets: Sequence[Target], read: ReadParts, batches: Sequence[Any]
) -> ReadParts:
    """Returns what reads the corrected parts. `batches` are a causal model's, of text."""
    firsts = [each["input_ids"][:, 0] for each in batches if isinstance(each, dict)]
    if not firsts:
        return read
    tokens = list(dict.fromkeys(torch.cat(firsts).tolist()))[:_MOST_TOKENS]
    batch = {"input_ids": torch.tensor(tokens, device="cpu")[:, None]}
    recorder = _Recorder(model, targets)
    with recorder.running():
        recorder.forward(batch)
    matcher = _Matcher(model, targets, read, recorder.outputs)
    with matcher.running():
        matcher.forward(batch)
    return matcher.corrected
