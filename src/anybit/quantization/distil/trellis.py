"""A trellis format's scales of rows and of columns, in training."""

import torch
from torch import Tensor

from anybit.formats.spec import Parts
from anybit.quantization.distil.trainable import Layer, Trainable
from anybit.quantization.plan import Target


class TrainableTrellis(Trainable):
    """A latent is the logarithm of a factor for an input or an output, so the matrix is packed only
    once, and its gradient takes no product."""

    def __init__(self, target: Target, start: Parts) -> None:
        super().__init__(target, start)
        self.weight = target.as_weight(start)
        self._stored: dict[str, Tensor] = {}  # the factors that the format's dtypes allow

    def first_latents(self) -> dict[str, Tensor]:
        return {
            name: torch.zeros_like(self.start[name], dtype=torch.float32, requires_grad=True)
            for name in ("row_scales", "col_scales")
        }

    def parts(self) -> dict[str, Tensor]:
        parts = dict(self.start)
        for name, latent in self.latents.items():
            dtype = parts[name].dtype
            largest = torch.finfo(dtype).max
            parts[name] = (parts[name] * latent.detach().exp()).clamp(-largest, largest).to(dtype)
        return parts

    def follow_latents(self) -> None:
        parts = self.parts()
        for name in self.latents:
            self._stored[name] = (parts[name].float() / self.start[name]).nan_to_num_(1)

    def multiply(self, x: Tensor, layer: Layer) -> Tensor:
        return layer(x * self._factors("col_scales")) * self._factors("row_scales")

    def look_up(self, indices: Tensor, layer: Layer) -> Tensor:
        of_rows = self._factors("row_scales")[indices.long(), None]
        return layer(indices) * self._factors("col_scales") * of_rows

    def _factors(self, name: str) -> Tensor:
        latent = self.latents[name]
        return self._stored[name] * (latent - latent.detach()).exp()
