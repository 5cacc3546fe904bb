"""A quantized matrix whose codes stay, while what they stand for is trained."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from anybit.formats.spec import Parts
from anybit.quantization.plan import Target
from anybit.quantization.rounding.format_grid import spec_of


class Trainable(ABC):
    """Each latent is a float that is rounded to what the format stores, on the way forward."""

    weight: Tensor  # as of the last `repack`

    def __init__(self, target: Target, start: Parts) -> None:
        self._target, self.start = target, start
        self.spec = spec_of(target.grid, target.shape)
        self.latents = self.first_latents()
        for latent in self.latents.values():
            latent.grad = torch.zeros_like(latent)

    def repack(self) -> None:
        self.weight = self._target.as_weight(self.parts())

    def gradient(self, name: str) -> Tensor:
        gradient = self.latents[name].grad
        assert gradient is not None
        return gradient

    @abstractmethod
    def first_latents(self) -> dict[str, Tensor]:
        """Those that give `start`."""

    @abstractmethod
    def parts(self) -> dict[str, Tensor]:
        """From the latents as they are now."""

    @abstractmethod
    def add_product_gradient(self, x: Tensor, gradient: Tensor) -> None:
        """x: [tokens, cols]; gradient: [tokens, rows]."""

    @abstractmethod
    def add_lookup_gradient(self, indices: Tensor, gradient: Tensor) -> None:
        """indices: [tokens]; gradient: [tokens, cols]."""
