"""A quantized matrix whose codes stay, while what they stand for is trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from anybit.formats.spec import Parts
from anybit.quantization.plan import Target

Layer = Callable[[Tensor], Tensor]


class Trainable(ABC):
    """Each latent is a float that is rounded to what the format stores, on the way forward.

    A latent acts either around the layer, where autograd finds its gradient, or inside `weight`.
    """

    weight: Tensor  # as of the last `follow_latents`

    def __init__(self, target: Target, start: Parts) -> None:
        self.target, self.start = target, start
        self.latents = self.first_latents()
        for latent in self.latents.values():
            latent.grad = torch.zeros_like(latent)

    @abstractmethod
    def first_latents(self) -> dict[str, Tensor]:
        """Those that give `start`."""

    @abstractmethod
    def parts(self) -> dict[str, Tensor]:
        """From the latents as they are now."""

    @abstractmethod
    def follow_latents(self) -> None:
        """Before the first pass, and after each change to them."""

    def multiply(self, x: Tensor, layer: Layer) -> Tensor:
        """`layer` multiplies by `weight`."""
        return layer(x)

    def look_up(self, indices: Tensor, layer: Layer) -> Tensor:
        return layer(indices)

    def add_product_gradient(self, x: Tensor, gradient: Tensor) -> None:  # noqa: B027
        """x: [tokens, cols]; gradient: [tokens, rows]."""

    def add_lookup_gradient(self, indices: Tensor, gradient: Tensor) -> None:  # noqa: B027
        """indices: [tokens]; gradient: [tokens, cols]."""
