"""The recurrent operations in torch, a token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from anybit.backends.torch.attention import Caches
from anybit.ir.batch import Batch
from anybit.ir.nodes import Op
from anybit.ir.recurrent import NORM_EPSILON, Convolution, DeltaRule, Mamba2, Scan
from anybit.ir.step import NO_SLOT


def _chunks(slots: Tensor, batch: Batch) -> list[tuple[range, Tensor]]:
    """Each one's rows, and a copy of the state before it."""
    starts = batch.chunk_starts.tolist()
    return [
        (range(start, end), torch.zeros_like(slots[0]) if slot == NO_SLOT else slots[slot].clone())
        for start, end, slot in zip(starts, starts[1:], batch.sources.tolist(), strict=False)
    ]


def _convolution(op: Convolution, caches: Caches, batch: Batch, x: Tensor) -> Tensor:
    kept, saves, sums = len(op.weight) - 1, batch.saves.tolist(), []
    slots = caches.slots(op.state).unflatten(1, (-1, x.shape[1]))[:, :kept]
    for rows, earlier in _chunks(slots, batch):
        seen, total = torch.cat([earlier, x[rows.start : rows.stop]]), op.bias
        for tap, weight in enumerate(op.weight):
            total = total + weight * seen[tap : tap + len(rows)]
        sums.append(total)
        for done, row in enumerate(rows, 1):
            if saves[row] != NO_SLOT:
                slots[saves[row]] = seen[done : done + kept]
    return functional.silu(torch.cat(sums)) if op.silu else torch.cat(sums)


def _scan(
    op: Scan,
    caches: Caches,
    batch: Batch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor,
) -> Tensor:
    """q, k: [tokens, key heads, key_dim]. Returns [tokens, heads, value_dim]."""
    shape, saves = (op.heads, op.key_dim, op.value_dim), batch.saves.tolist()
    slots = caches.slots(op.state)[:, : op.key_dim * v.shape[1]].unflatten(1, shape)
    q, k = (each.repeat_interleave(op.heads // op.key_heads, 1)[..., None] for each in (q, k))
    v = v.unflatten(1, (op.heads, 1, -1))
    decay, rate, outputs = log_decay.exp()[..., None, None], rate[..., None, None], []
    for rows, state in _chunks(slots, batch):
        for row in rows:
            state.mul_(decay[row])
            recalled = (k[row] * state).sum(1, keepdim=True) if isinstance(op, DeltaRule) else 0
            state.addcmul_(k[row], rate[row] * (v[row] - recalled))
            outputs.append((q[row] * state).sum(1))
            if saves[row] != NO_SLOT:
                slots[saves[row]] = state
    return torch.stack(outputs)


def _delta_rule(
    op: DeltaRule, caches: Caches, batch: Batch, q: Tensor, k: Tensor, *others: Tensor
) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, op.key_dim))
        return x * (x.square().sum(2, keepdim=True) + NORM_EPSILON).rsqrt()

    return _scan(op, caches, batch, unit(q) * op.key_dim**-0.5, unit(k), *others).flatten(1)


def _mamba2(
    op: Mamba2, caches: Caches, batch: Batch, c: Tensor, b: Tensor, x: Tensor, dt: Tensor
) -> Tensor:
    c, b = (each.unflatten(1, (-1, op.key_dim)) for each in (c, b))
    y = _scan(op, caches, batch, c, b, x, dt * op.a, dt)
    return (y + op.d[:, None] * x.reshape_as(y)).flatten(1)


OPERATIONS: dict[type[Op], Callable[..., Tensor]] = {
    Convolution: _convolution,
    DeltaRule: _delta_rule,
    Mamba2: _mamba2,
}
