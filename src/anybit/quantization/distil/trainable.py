"""A matrix in a table format, whose codes stay while its scales, offsets and tables are trained."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.formats.codes import unpack_codes
from anybit.formats.spec import Parts
from anybit.quantization.plan import Target
from anybit.quantization.rounding.format_grid import spec_of
from anybit.quantization.statistics.float32 import for_statistics


class Trainable:
    """Each latent is a float that is rounded to what the format stores, on the way forward."""

    weight: Tensor  # as of the last `repack`

    def __init__(self, target: Target, start: Parts) -> None:
        self._target, self.start = target, start
        self.spec = spec_of(target.grid, target.shape)
        self.latents = self._first_latents()
        for latent in self.latents.values():
            latent.grad = torch.zeros_like(latent)

    def repack(self) -> None:
        self.weight = self._target.as_weight(self.parts())

    def _first_latents(self) -> dict[str, Tensor]:
        kind, parts = self.spec.kind, self.start
        scales = parts["scales"].float()
        largest = scales.abs().amax(1, keepdim=True).clamp(min=2**-14)
        self._scale_unit = torch.ones_like(largest) if kind.scale == "int8" else largest / 127
        latents = {
            "scales": scales / self._scale_unit,
            "row_scales": torch.zeros_like(parts["row_scales"]),  # the logarithm of a factor
        }
        if kind.table == "learned":
            latents["table"] = parts["table"].float()
        if self.spec.offsets:
            latents["offsets"] = parts["offsets"].float()
        return latents

    def add_product_gradient(self, x: Tensor, gradient: Tensor) -> None:
        """x: [tokens, cols]; gradient: [tokens, rows]."""
        parts, x, gradient = self.parts(), for_statistics(x), for_statistics(gradient)
        for some in self.spec.row_chunks():
            self._add_gradient(parts, some, (gradient[:, some].T @ x).float())

    def add_lookup_gradient(self, indices: Tensor, gradient: Tensor) -> None:
        """indices: [tokens]; gradient: [tokens, cols]."""
        rows, places = indices.unique(return_inverse=True)
        summed = gradient.new_zeros(len(rows), self.spec.cols).index_add_(0, places, gradient)
        self._add_gradient(self.parts(), rows, summed)

    def parts(self) -> dict[str, Tensor]:
        parts = dict(self.start)
        for name, latent in self.latents.items():
            if name == "row_scales":
                parts[name] = parts[name] * latent.exp()
            elif parts[name].is_floating_point():
                parts[name] = (latent * self._scale_unit).clamp(-65504, 65504).half()
            else:
                ends = (-64, 63) if name == "table" else (-127, 127)
                parts[name] = latent.clamp_(*ends).round().to(torch.int8)
        return parts

    def _add_gradient(
        self, all_parts: dict[str, Tensor], rows: slice | Tensor, of_weights: Tensor
    ) -> None:
        spec, kind, parts = self.spec, self.spec.kind, self.spec.select_rows(all_parts, rows)

        def grouped(values: Tensor) -> Tensor:
            spare = spec.groups * spec.group_cols - values.shape[1]
            return (pad(values, (0, spare)) if spare else values).view(len(values), spec.groups, -1)

        of_weights, codes = grouped(of_weights), unpack_codes(parts["codes"], kind.bits)
        if kind.table == "even":
            levels = grouped(codes).float().sub_(2 ** (kind.bits - 1))
        else:
            codes = grouped(codes).flatten(1).long()
            levels = grouped(parts["table"].float().expand(len(codes), -1).gather(1, codes))
        row_scales, scales = parts["row_scales"][:, None], parts["scales"].float()
        of_scales = levels.mul_(of_weights).sum(-1) * row_scales
        found = {
            "scales": of_scales * self._scale_unit[rows],
            "row_scales": (of_scales * scales).sum(1),
        }
        if spec.offsets:
            found["offsets"] = of_weights.sum(-1) * parts["row_offsets"][:, None]
        if kind.table == "learned":
            of_levels = (of_weights * (scales * row_scales)[..., None]).flatten(1)
            found["table"] = of_levels.new_zeros(len(codes), 2**kind.bits).scatter_add_(
                1, codes, of_levels
            )
        for name, gradient in found.items():
            total = self.latents[name].grad
            assert total is not None
            total[rows] += gradient
