"""What the grids of anybit's own formats share."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from anybit.backends.dispatch import backend_for
from anybit.formats import Scheme, get_format
from anybit.formats.spec import Parts, Spec
from anybit.quantization.rounding.grid import Grid, Shape
from anybit.tensor import QuantizedTensor
from anybit.tensor.fit import fit


@dataclass(frozen=True)
class FormatGrid(Grid):
    scheme: Scheme

    def spec(self, shape: Shape) -> Spec:
        return _spec(self.scheme, *shape)

    @property
    def bits(self) -> int:
        return get_format(self.scheme.format).bits

    @property
    def shared_parts(self) -> tuple[str, ...]:
        return self.spec((1, 1)).shared_parts

    def stored_bytes(self, shape: Shape) -> int | None:
        return self.spec(shape).stored_bytes

    def fit(self, weight: Tensor, importance: Tensor | None) -> dict[str, Tensor]:
        spec = _spec(self.scheme, *weight.shape)
        return spec.empty_parts("meta") if weight.is_meta else fit(spec, weight, importance)

    def decode(self, shape: Shape, parts: Parts) -> Tensor:
        like = parts["codes"].new_empty(0, dtype=torch.float32)
        return self.as_weight(shape, parts, like).dequantize()

    def as_weight(self, shape: Shape, parts: Parts, like: Tensor) -> QuantizedTensor:
        spec, moved = self.spec(shape), {name: each.to(like.device) for name, each in parts.items()}
        return QuantizedTensor(backend_for(like.device).pack(spec, moved), spec.json, like.dtype)

    def scale_rows(self, parts: Parts, rows: Tensor, factors: Tensor) -> Parts:
        scaled = {
            name: parts[name].clone() for name in parts.keys() & {"row_scales", "row_offsets"}
        }
        for part in scaled.values():
            part[rows.to(part.device)] *= factors.to(part.device)
        return {**parts, **scaled}


def spec_of(grid: Grid, shape: Shape) -> Spec:
    """For the writers of anybit's checkpoints, which hold no other grid."""
    assert isinstance(grid, FormatGrid)
    return grid.spec(shape)


@lru_cache(maxsize=4096)
def _spec(scheme: Scheme, rows: int, cols: int) -> Spec:
    return Spec(scheme.format, scheme.group_size, scheme.offsets, rows, cols)
