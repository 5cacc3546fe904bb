"""Measures how much of a tuning a merged model keeps: in its weights, and in its predictions."""

import inspect
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anybit.finetune.data import Sample
from anybit.nn import Linear
from anybit.nn.convert import is_transposed
from anybit.nn.layers import set_activations
from anybit.quantization.divergence import divergence_terms

LEAST_SHARE = 0.95
_SCORED_TOKENS, _READ_TOKENS = 4096, 16384
_COMPARED_TOKENS = 2048  # whose whole distributions are held
_SKETCH_SIZE = 64
_NO_CHANGE = 1e-6  # of a sketch's norm; fp32 sums differ by less

Sketches = dict[str, Tensor]


def sketches(model: nn.Module) -> Sketches:
    """A small random projection of each weight, which keeps its norm and its inner products."""
    found = {}
    for name, weight in _weights(model):
        if weight.dim() < 2:
            found[name] = weight.detach().float().cpu().clone()
            continue
        matrix = weight.detach() if weight.dim() == 2 else weight.detach().flatten(0, -2)
        seeded = torch.Generator().manual_seed(0)
        left, right = (
            torch.randn(_SKETCH_SIZE, side, generator=seeded).to(matrix.device) / _SKETCH_SIZE**0.5
            for side in matrix.shape
        )
        found[name] = (functional.linear(right, matrix.float()) @ left.T).cpu()
    return found


def updates(base: Sketches, tuned: Sketches) -> Sketches:
    """Of the weights that the adapter changed."""
    changes = {name: tuned[name] - base[name] for name in base.keys() & tuned.keys()}
    return {n: each for n, each in changes.items() if each.norm() > _NO_CHANGE * base[n].norm()}


def share_of_update(base: Sketches, tuned: Sketches, merged: Sketches) -> float | None:
    """How far the merged weights went in the update's direction, in the mean over those changed."""
    shares = [
        float(((merged[name] - base[name]) * update).sum() / update.square().sum())
        for name, update in updates(base, tuned).items()
    ]
    return sum(shares) / len(shares) if shares else None


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Matrices as [out, in], as a quantized layer has them."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, weight in module.named_parameters(prefix, recurse=False):
            if weight.is_floating_point():
                yield name, weight.T if is_transposed(module) and weight.dim() == 2 else weight


def some_of(samples: Sequence[Sample]) -> list[Sample]:
    """Enough to measure on, from all over the file."""
    chosen, scored, read = [], 0, 0
    for each in random.Random(0).sample(list(samples), len(samples)):
        if scored >= _SCORED_TOKENS or read >= _READ_TOKENS:
            break
        if not each.learned:
            continue
        end = int(each.is_learned.nonzero()[: _SCORED_TOKENS - scored][-1]) + 1
        chosen.append(Sample(each.ids[:end], each.is_learned[:end]))
        scored, read = scored + chosen[-1].learned, read + end
    return chosen


@dataclass(frozen=True)
class Predictions:
    losses: Tensor  # [tokens], in nats
    distributions: Tensor  # [the first of them, vocabulary], as log-probabilities

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def divergence(self, other: "Predictions") -> float:
        """The mean KL(self || other)."""
        pairs = zip(self.distributions.split(64), other.distributions.split(64), strict=True)
        total = sum(float(divergence_terms(p, q).sum()) for p, q in pairs)
        return max(0.0, total / len(self.distributions))

    def margin(self, other: "Predictions") -> float:
        """Two standard errors of the difference in loss."""
        return 2 * float((self.losses - other.losses).std() / len(self.losses) ** 0.5)


def predict(model: Any, samples: Sequence[Sample]) -> Predictions:
    """Of the learned tokens. Activations are exact, so that only the weights count."""
    layers = {each: each.activations for each in model.modules() if isinstance(each, Linear)}
    set_activations(model, "float")
    can_choose = "logits_to_keep" in inspect.signature(model.forward).parameters
    losses, distributions, room = [], [], _COMPARED_TOKENS
    for sample in samples:
        ids = sample.ids.long().to(model.device)
        places = sample.is_learned[1:].nonzero()[:, 0].to(model.device)
        chosen = {"logits_to_keep": places} if can_choose else {}
        logits = model(input_ids=ids[None], use_cache=False, **chosen).logits[0]
        logits = (logits if can_choose else logits[places]).float().log_softmax(-1)
        losses.append(-logits.gather(1, ids[places + 1, None])[:, 0].cpu())
        distributions.append(logits[:room].to("cpu", copy=True))
        room -= len(distributions[-1])
    for layer, activations in layers.items():
        layer.activations = activations
    return Predictions(torch.cat(losses), torch.cat(distributions))
