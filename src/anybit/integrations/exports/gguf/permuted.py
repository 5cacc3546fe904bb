"""A grid for a matrix whose columns the file keeps in another order, so that its blocks differ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.formats.spec import Parts
from anybit.quantization.rounding.grid import Grid, Objective, Shape


@dataclass(frozen=True)
class PermutedGrid(Grid):
    """Its parts are those of `inner`, for the columns in `order`."""

    inner: Grid
    order: tuple[int, ...]

    @property
    def bits(self) -> float:
        return self.inner.bits

    def stored_bytes(self, shape: Shape) -> int | None:
        return self.inner.stored_bytes(shape)

    def fit(self, weight: Tensor, importance: Tensor | None) -> dict[str, Tensor]:
        order = torch.tensor(self.order, device="cpu")
        return self.inner.fit(weight[:, order], None if importance is None else importance[order])

    def objective(self, weight: Tensor, hessian: Tensor, tokens: int = 0) -> Objective:
        order = torch.tensor(self.order, device="cpu")
        inner = self.inner.objective(weight[:, order], hessian[order[:, None], order], tokens)
        return _PermutedObjective(inner, order)

    def decode(self, shape: Shape, parts: Parts) -> Tensor:
        return self.inner.decode(shape, parts)[:, torch.tensor(self.order, device="cpu").argsort()]

    def scale_rows(self, parts: Parts, rows: Tensor, factors: Tensor) -> Parts:
        return self.inner.scale_rows(parts, rows, factors)


class _PermutedObjective(Objective):
    def __init__(self, inner: Objective, order: Tensor) -> None:
        self._inner, self._order, self.doubt = inner, order, inner.doubt

    def round_rows(self, weights: Tensor, refit: bool) -> dict[str, Tensor]:
        return self._inner.round_rows(weights[:, self._order], refit)
