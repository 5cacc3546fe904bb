"""A matrix as adapters leave it: what is stored, and a low-rank update that is kept apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.ir.values import Update
from anybit.models.sources import Source

_FLOATS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Edited:
    """It always has all rows, also in a split model."""

    source: Source
    update: Update | None = None

    @staticmethod
    def of(source: Source) -> "Edited":
        return Edited(source, source.term)

    def then(self, later: Update) -> "Edited":
        if (earlier := self.update) is None:
            return Edited(self.source, later)
        up, gains, shift = earlier.up, earlier.gains, earlier.shift
        if later.gains is not None:
            up = up * later.gains[:, None]
            gains = later.gains if gains is None else gains * later.gains
            shift = None if shift is None else shift * later.gains
        if later.shift is not None:
            shift = later.shift if shift is None else shift + later.shift
        down = torch.cat([earlier.down, later.down])
        return Edited(self.source, Update(down, torch.cat([up, later.up], 1), gains, shift))

    def bias(self, stored: Tensor | None) -> Tensor | None:
        """What the layer gives for zeros."""
        if (update := self.update) is None:
            return stored
        if stored is None:
            return update.shift
        scaled = stored if update.gains is None else stored * update.gains
        return scaled if update.shift is None else scaled + update.shift

    def reader(self) -> Callable[[Tensor], Tensor]:
        """From indices to those rows, in fp32."""
        stored, update = self.source.reader(), self.update
        if update is None:
            return stored

        def rows(indices: Tensor) -> Tensor:
            gains = 1 if update.gains is None else update.gains[indices, None]
            return torch.addmm(stored(indices) * gains, update.up[indices], update.down)

        return rows

    def runs(self) -> Iterator[Tensor]:
        """All rows, a few at a time."""
        rows, cols = self.source.shape
        every = torch.arange(rows, device="cpu")
        return map(self.reader(), every.split(max(1, _FLOATS_AT_ONCE // cols)))

    def floats(self, rows: int | None = None) -> Tensor:
        """With `rows`, resized as Transformers does it: a new row is the mean of the old ones."""
        old, cols = self.source.shape
        values = torch.empty(max(old, rows or 0), cols, dtype=torch.float32, device="cpu")
        start = 0
        for run in self.runs():
            values[start : start + len(run)] = run
            start += len(run)
        values[old:] = values[:old].mean(0)
        return values[:rows]

    def replaced(self, table: Tensor) -> "Edited":
        table = narrowed(table)
        return Edited(Source((len(table), table.shape[1]), lambda: table, self.source.placement))


def narrowed(weight: Tensor) -> Tensor:
    """In half precision if that holds it, since every token reads it whole."""
    if weight.dtype is torch.float32 and (half := weight.half()).isfinite().all():
        return half
    return weight
