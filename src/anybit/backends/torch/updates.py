"""Every adapter's update to one matrix, applied to a mixed batch in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anybit.ir.values import Update


class StackedUpdates:
    """The adapters are stacked along their ranks, and each token masks out the others'.

    So no shape depends on who is in the batch and the host reads nothing, which lets a step be
    captured. The price is work for every adapter that is loaded.
    """

    def __init__(self, updates: Sequence[Update | None], device: torch.device) -> None:
        present = {number: each for number, each in enumerate(updates, 1) if each}
        self._down = torch.cat([each.down for each in present.values()]).to(device)
        self._up = torch.cat([each.up for each in present.values()], 1).to(device)
        owners = [number for number, each in present.items() for _ in range(len(each.down))]
        self._owners = torch.tensor(owners, device=device)

        def by_adapter(vectors: list[Tensor | None], neutral: float) -> Tensor | None:
            if all(each is None for each in vectors):
                return None
            blank = torch.full([len(self._up)], neutral, dtype=torch.float32, device="cpu")
            rows = [blank if each is None else each for each in (None, *vectors)]
            return torch.stack(rows).to(device)

        self._gains = by_adapter([each.gains if each else None for each in updates], 1)
        self._shifts = by_adapter([each.shift if each else None for each in updates], 0)

    def apply(self, x: Tensor, y: Tensor, adapters: Tensor) -> Tensor:
        """adapters: each row's, counted from 1."""
        narrow = (x @ self._down.T).masked_fill_(self._owners != adapters[:, None], 0)
        if self._gains is not None:
            y = y * self._gains[adapters]
        if self._shifts is not None:
            y = y + self._shifts[adapters]
        return torch.addmm(y, narrow, self._up.T)
