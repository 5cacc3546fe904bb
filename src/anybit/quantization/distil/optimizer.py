"""Steps that each cost about the same divergence, whichever latent takes them.

Adam divides by the root of the second moment, and so moves every latent equally far. But a scale
that covers an outlying column is hundreds of times stiffer than its neighbours, and one wrong step
in it undoes all other gains. The second moment itself is proportional to that stiffness, so this
divides by it, as a natural gradient does.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from anybit.quantization.workspace import Tensors

_RATE = 0.05
_MOMENTUM, _MEMORY = 0.9, 0.99
_SAMPLED = 1024  # of each tensor's second moments, for their median


class Optimizer:
    """A latent's name ends in "/kind". Those of one kind are in the same units."""

    def __init__(self, latents: Mapping[str, Tensor]) -> None:
        self.latents = latents
        self.state: Tensors = {
            f"{moment} {name}": torch.zeros_like(latent)
            for name, latent in latents.items()
            for moment in ("mean", "square")
        }
        self._count = sum(each.numel() for each in latents.values())

    def step(self, number: int, share_of_rate: float, loss: float, predictions: float) -> None:
        """Takes and clears the gradients. `number` counts from 1; `loss` is a typical one."""
        samples = defaultdict(list)
        for name, latent in self.latents.items():
            assert latent.grad is not None
            gradient, square = latent.grad.nan_to_num_(0, 0, 0), self.state[f"square {name}"]
            self.state[f"mean {name}"].lerp_(gradient, 1 - _MOMENTUM)
            square.lerp_(gradient.square_(), 1 - _MEMORY)
            gradient.zero_()
            samples[_kind(name)].append(square.flatten()[:: max(1, square.numel() // _SAMPLED)])
        # A latent that the text hardly touches only seems to be slack.
        floors = {kind: _positive_median(torch.cat(own)) for kind, own in samples.items()}
        # In these terms, a step's harm is the same share of the loss for any model and batch.
        rate = _RATE * share_of_rate * loss / math.sqrt(max(predictions, 1) * self._count)
        rate *= (1 - _MEMORY**number) / (1 - _MOMENTUM**number)
        for name, latent in self.latents.items():
            stiffness = self.state[f"square {name}"] + floors[_kind(name)]
            latent.addcdiv_(self.state[f"mean {name}"], stiffness, value=-rate)


def _kind(name: str) -> str:
    return name.rpartition("/")[2]


def _positive_median(values: Tensor) -> float:
    positive = values[values > 0]
    return float(positive.median()) if len(positive) else 1
