"""The trellis formats' convolutional code, and Viterbi's search of it in plain torch.

It is Ungerboeck's code of 64 states. A state is the last six bits of the path, the latest lowest.
"""

import torch
from torch import Tensor

MEMORY = 6
LOOKAHEAD = 32  # columns past which a search hardly ever changes its mind
_STATES = 2**MEMORY
_MAX_DECISIONS = 2**28  # held at once


def level_indices(codes: Tensor) -> Tensor:
    """codes: [rows, MEMORY + n] uint8, which start with those before. Returns [rows, n]."""
    path, end = codes & 1, codes.shape[1]
    u = [path[:, MEMORY - lag : end - lag] for lag in range(MEMORY + 1)]
    return codes[:, MEMORY:] >> 1 << 2 | (u[0] ^ u[1] ^ u[6]) << 1 | (u[2] ^ u[4])


def search_path(aims: Tensor, levels: Tensor, before: Tensor) -> Tensor:
    """The codes whose levels are nearest to `aims`, [rows, cols], as uint8.

    levels: rising, in the dtype of `aims`; before: [rows, MEMORY], the codes that precede.
    """
    step = max(1, _MAX_DECISIONS // _STATES // aims.shape[1])
    pairs = zip(aims.split(step), before.split(step), strict=True)
    return torch.cat([_search(some, levels, theirs) for some, theirs in pairs])


def _search(aims: Tensor, levels: Tensor, before: Tensor) -> Tensor:
    (rows, cols), device = aims.shape, aims.device
    # A branch is seven bits of the path. It leaves state `branch >> 1` for `branch & 63`.
    branches, lags = torch.arange(2 * _STATES, device=device), torch.arange(MEMORY, -1, -1)
    lags = lags.to(device)
    subsets = level_indices((branches[:, None] >> lags & 1).byte())[:, 0].long()
    table = levels.view(-1, 4).T.contiguous()  # [subset, the code's upper bits]
    bounds = (table[:, 1:] + table[:, :-1]) / 2
    flat = aims.T.reshape(1, -1).expand(4, -1).contiguous()
    nearest = torch.searchsorted(bounds, flat)
    losses = (table.gather(1, nearest) - flat).square_().view(4, cols, rows)

    totals = aims.new_full((_STATES, rows), torch.inf)
    totals.scatter_(0, (before.long() & 1).mul(1 << lags[1:]).sum(1)[None], 0)
    decisions = aims.new_empty(cols, _STATES, rows, dtype=torch.bool)
    for col in range(cols):
        tried = losses[subsets, col].view(_STATES, 2, rows) + totals[:, None]
        first, second = tried.view(2, _STATES, rows)
        decisions[col], totals = second < first, torch.minimum(first, second)

    state, path = totals.argmin(0, keepdim=True), branches.new_empty(cols, rows)
    for col in reversed(range(cols)):
        path[col : col + 1] = branch = state + _STATES * decisions[col].gather(0, state)
        state = branch >> 1
    upper = nearest.gather(0, subsets[path.view(1, -1)]).view(cols, rows)
    return (upper << 1 | path & 1).T.byte()
