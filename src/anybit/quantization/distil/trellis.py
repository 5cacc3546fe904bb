"""A trellis format's scales of rows and of columns, in training."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from anybit.quantization.distil.trainable import Trainable
from anybit.quantization.statistics.float32 import product


class TrainableTrellis(Trainable):
    """A latent is the logarithm of a factor. Its gradient is then an output or an input times the
    gradient there, which needs no float copy of the matrix."""

    def first_latents(self) -> dict[str, Tensor]:
        names = "row_scales", "col_scales"
        return {name: torch.zeros_like(self.start[name], dtype=torch.float32) for name in names}

    def parts(self) -> dict[str, Tensor]:
        parts = dict(self.start)
        for name, latent in self.latents.items():
            dtype = parts[name].dtype
            largest = torch.finfo(dtype).max
            parts[name] = (parts[name] * latent.exp()).clamp(-largest, largest).to(dtype)
        return parts

    def add_product_gradient(self, x: Tensor, gradient: Tensor) -> None:
        with torch.enable_grad():
            given = x.detach().requires_grad_()
            y = product(given, self.weight)
            (passed,) = torch.autograd.grad(y, given, gradient)
        self.gradient("row_scales").add_(y.detach().mul_(gradient).sum(0))
        self.gradient("col_scales").add_(passed.mul_(x).sum(0))

    def add_lookup_gradient(self, indices: Tensor, gradient: Tensor) -> None:
        effects = embedding(indices, self.weight).float() * gradient
        self.gradient("row_scales").index_add_(0, indices, effects.sum(1))
        self.gradient("col_scales").add_(effects.sum(0))
