"""The trellis formats' convolutional code, and Viterbi's search of it in plain torch.

It is Ungerboeck's code of 64 states. A state is the last six bits of the path, the latest lowest.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

MEMORY = 6
LOOKAHEAD = 32  # columns that a search sees beyond those that it settles
MAX_COLS = 256  # of one search
_STATES = 2**MEMORY
OWN_MISSES = 16  # that each survivor feeds back for itself


class Feedback(NamedTuple):
    """A column adds `shares[col, :col] @ misses[:col]` to its aim, and its own miss of that sum
    counts by its importance. This is per-survivor processing (Raheli et al., 1995)."""

    shares: Tensor  # [cols, cols], contiguous
    importance: Tensor  # [cols]


class Search(Protocol):
    def __call__(
        self, aims: Tensor, levels: Tensor, before: Tensor, feedback: Feedback | None = None
    ) -> Tensor: ...


def level_indices(codes: Tensor) -> Tensor:
    """codes: [rows, MEMORY + n] uint8, which start with those before. Returns [rows, n]."""
    path, end = codes & 1, codes.shape[1]
    u1, u2, u4, u6 = (path[:, MEMORY - lag : end - lag] for lag in (1, 2, 4, 6))
    return (u2 ^ u4).add_(codes[:, MEMORY:] ^ u1 ^ u6, alpha=2)


def search_path(
    aims: Tensor, levels: Tensor, before: Tensor, feedback: Feedback | None = None
) -> Tensor:
    """The codes whose levels are nearest to `aims`, [rows, at most MAX_COLS], as uint8.

    levels: rising, in the dtype of `aims`; before: [rows, MEMORY], the codes that precede.
    """
    step = 2**13 if aims.is_cpu else 2**15  # for the memory of the decisions
    pairs = zip(aims.split(step), before.split(step), strict=True)
    return torch.cat([_Search(some, levels, theirs).run(feedback) for some, theirs in pairs])


class _Search:
    """A branch is seven bits of the path. It leaves state `branch >> 1` for `branch & 63`."""

    def __init__(self, aims: Tensor, levels: Tensor, before: Tensor) -> None:
        (rows, cols), device = aims.shape, aims.device
        self.aims = aims.T.clone(memory_format=torch.contiguous_format)
        self.branches = torch.arange(2 * _STATES, device=device)
        lags = torch.arange(MEMORY, -1, -1, device=device)
        self.subsets = level_indices((self.branches[:, None] >> lags & 1).byte())[:, 0].long()
        self.table = levels.view(-1, 4).T.contiguous()  # [subset, the code's upper bits]
        self.bounds = (self.table[:, 1:] + self.table[:, :-1]) / 2
        self.totals = aims.new_full((_STATES, rows), torch.inf)
        self.totals.scatter_(0, (before.long() & 1).mul(1 << lags[1:]).sum(1)[None], 0)
        self.decisions = aims.new_empty(cols, _STATES, rows, dtype=torch.bool)

    def run(self, feedback: Feedback | None) -> Tensor:
        nearest = self._forward_with(feedback) if feedback else self._forward()
        state, path = self.totals.argmin(0, keepdim=True), self.branches.new_empty(self.aims.shape)
        for col in reversed(range(len(path))):
            path[col : col + 1] = branch = state + _STATES * self.decisions[col].gather(0, state)
            state = branch >> 1
        return (nearest.gather(0, self.subsets[path][None])[0] << 1 | path & 1).T.byte()

    def _forward(self) -> Tensor:
        """Returns the upper bits of the code that each subset offered, [4, cols, rows]."""
        nearest = self._nearest(self.aims.flatten())
        losses = (self.table.gather(1, nearest).view(4, *self.aims.shape) - self.aims).square_()
        for col in range(len(self.aims)):
            self._advance(col, losses[self.subsets, col])
        return nearest.view_as(losses)

    def _forward_with(self, feedback: Feedback) -> Tensor:
        """Each survivor aims at a value of its own, which makes up for its latest misses. Older
        ones are taken from the best survivor, as are the four levels to choose from."""
        aims, shares, offered = self.aims, pad(feedback.shares, (OWN_MISSES, 0)), []
        misses = aims.new_zeros(*self.totals.shape, OWN_MISSES)
        for col in range(len(aims)):
            own = aims[col] + misses @ shares[col, col : col + OWN_MISSES]
            best = self.totals.argmin(0, keepdim=True)
            aims[col + 1 :] += shares[col + 1 :, col, None] * misses[..., 0].gather(0, best)
            offered.append(self._nearest(own.gather(0, best)[0]))
            tried = own[self.branches >> 1] - self.table.gather(1, offered[-1])[self.subsets]
            is_upper = self._advance(col, tried.square() * feedback.importance[col])
            longer = torch.cat([misses[self.branches >> 1, :, 1:], tried[..., None]], -1)
            misses = torch.where(is_upper[..., None], longer[_STATES:], longer[:_STATES])
        return torch.stack(offered, 1)

    def _nearest(self, values: Tensor) -> Tensor:
        return torch.searchsorted(self.bounds, values.expand(4, -1).contiguous(), right=True)

    def _advance(self, col: int, losses: Tensor) -> Tensor:
        """losses: [branches, rows]. Returns which states took the upper of their two branches."""
        lower, upper = (losses.view(_STATES, 2, -1) + self.totals[:, None]).view(2, _STATES, -1)
        self.totals = torch.minimum(lower, upper)
        return torch.lt(upper, lower, out=self.decisions[col])
