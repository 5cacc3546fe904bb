"""The recurrent operations. A program takes one chunk through a share of its state.

Each finds its rows and slots on the device, and writes nothing for an empty chunk, so that a step
can be captured.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from anybit.backends.torch.attention import Caches
from anybit.backends.triton import overlap
from anybit.backends.triton.launch import launch, power_of_two
from anybit.ir.batch import Batch
from anybit.ir.nodes import Op
from anybit.ir.recurrent import NORM_EPSILON, Convolution, DeltaRule, Mamba2, Scan

_TOKENS, _CHANNELS = 8, 128  # the convolution's tile
_STATE_FLOATS = 1024  # in the registers of each of a scan's warps
_EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _convolve(
    x,
    weight,
    bias,
    y,
    slots,
    starts,
    sources,
    saves,
    stride,
    slot_stride,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    T: tl.constexpr,
    C: tl.constexpr,
):
    """A slot is [TAPS - 1, WIDTH]."""
    overlap.wait()
    chunk, cols = tl.program_id(0), tl.program_id(1) * C + tl.arange(0, C)[None, :]
    start, end = tl.load(starts + chunk), tl.load(starts + chunk + 1)
    source, first = tl.load(sources + chunk), start
    kept_end = tl.where(source < 0, -TAPS, start)  # the slot holds the rows before this
    while first < end:
        rows = first + tl.arange(0, T)[:, None]
        inside, save = (rows < end) & (cols < WIDTH), tl.load(saves + rows, rows < end, -1)
        total = tl.zeros((T, C), tl.float32) + tl.load(bias + cols, cols < WIDTH, 0.0)
        for tap in tl.static_range(TAPS):
            seen = rows + (tap + 1 - TAPS)
            kept = slots + source * slot_stride + (rows - start + tap) * WIDTH + cols
            values = tl.load(x + seen * stride + cols, inside & (seen >= start), 0.0)
            values += tl.load(kept, inside & (seen < kept_end), 0.0)
            total += values * tl.load(weight + tap * WIDTH + cols, cols < WIDTH, 0.0)
            if tap > 0:
                tl.debug_barrier()  # the slot may be the source, which other threads have read
                saved = slots + save * slot_stride + (tap - 1) * WIDTH + cols
                tl.store(saved, values, inside & (save >= 0))
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(y + rows * WIDTH + cols, total, inside)
        first += T


def convolution(op: Convolution, slots: Tensor, batch: Batch, x: Tensor) -> Tensor:
    (taps, width), y = op.weight.shape, x.new_empty(x.shape)
    tensors = x, op.weight, op.bias, y, slots, batch.chunk_starts, batch.sources, batch.saves
    sizes = x.stride(0), slots.stride(0), width, taps, op.silu, _TOKENS, _CHANNELS
    launch(_convolve, (len(batch.sources), -(-width // _CHANNELS)), *tensors, *sizes, early=True)
    return y


@triton.jit
def _scan(
    q,
    k,
    v,
    log_decay,
    rate,
    a,
    d,
    y,
    slots,
    starts,
    sources,
    saves,
    q_stride,
    k_stride,
    v_stride,
    decay_stride,
    rate_stride,
    slot_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
):
    """`a` and `d` are None for the delta rule. A slot is [HEADS, VALUE_DIM, KEY_DIM], so that the
    sums over a key stay within a warp."""
    overlap.wait()
    chunk, head = tl.program_id(0), tl.program_id(1)
    row, end = tl.load(starts + chunk), tl.load(starts + chunk + 1)
    keys, values = tl.arange(0, K)[None, :], tl.program_id(2) * V + tl.arange(0, V)[:, None]
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    key_cols, cols = head // GROUP * KEY_DIM + keys, head * VALUE_DIM + values
    own, source = slots + cols * KEY_DIM + keys, tl.load(sources + chunk)
    known = tl.where(source < 0, 0, KEY_DIM)
    state = tl.load(own + source * slot_stride, (keys < known) & is_value, 0.0)

    # Each token's inputs are loaded a turn early, since nothing else would hide the wait.
    ahead = tl.minimum(row, end - 1)  # empty chunks come last
    next_query = tl.load(q + key_cols + ahead * q_stride, is_key, 0.0)
    next_key = tl.load(k + key_cols + ahead * k_stride, is_key, 0.0)
    next_value = tl.load(v + cols + ahead * v_stride, is_value, 0.0)
    next_decay = tl.load(log_decay + head + ahead * decay_stride)
    next_rate = tl.load(rate + head + ahead * rate_stride)
    while row < end:
        query, key, value, decay, beta = next_query, next_key, next_value, next_decay, next_rate
        save, ahead = tl.load(saves + row), tl.minimum(row + 1, end - 1)
        next_query = tl.load(q + key_cols + ahead * q_stride, is_key, 0.0)
        next_key = tl.load(k + key_cols + ahead * k_stride, is_key, 0.0)
        next_value = tl.load(v + cols + ahead * v_stride, is_value, 0.0)
        next_decay = tl.load(log_decay + head + ahead * decay_stride)
        next_rate = tl.load(rate + head + ahead * rate_stride)
        if a is None:
            query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + _EPSILON) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + _EPSILON)
            state *= tl.exp(decay)
            state += key * (beta * (value - tl.sum(state * key, 1, keep_dims=True)))
            out = tl.sum(state * query, 1, keep_dims=True)
        else:
            state = state * tl.exp(decay * tl.load(a + head)) + key * (beta * value)
            out = tl.sum(state * query, 1, keep_dims=True) + tl.load(d + head) * value
        tl.store(y + row * (HEADS * VALUE_DIM) + cols, out, is_value)
        if save >= 0:
            tl.store(own + save * slot_stride, state, is_key & is_value)
        row += 1


def scan(op: Scan, slots: Tensor, batch: Batch, q: Tensor, k: Tensor, *others: Tensor) -> Tensor:
    v, *gates = others
    inputs, y = (q, k, v, gates[0], gates[-1]), v.new_empty(v.shape)
    constants = (op.a, op.d) if isinstance(op, Mamba2) else (None, None)
    keys = power_of_two(op.key_dim)
    values = min(power_of_two(op.value_dim), max(1, _STATE_FLOATS // keys))
    launch(
        _scan,
        (len(batch.sources), op.heads, -(-op.value_dim // values)),
        *(*inputs, *constants, y, slots, batch.chunk_starts, batch.sources, batch.saves),
        *(each.stride(0) for each in (*inputs, slots)),
        *(op.heads, op.heads // op.key_heads, op.key_dim, op.value_dim, keys, values),
        num_warps=max(1, keys // _STATE_FLOATS),
        early=True,
    )
    return y


def _on_slots(apply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operation(op: Convolution | Scan, caches: Caches, batch: Batch, *inputs: Tensor) -> Tensor:
        return apply(op, caches.slots(op.state), batch, *inputs)

    return operation


OPERATIONS: dict[type[Op], Callable[..., Tensor]] = {
    Convolution: _on_slots(convolution),
    DeltaRule: _on_slots(scan),
    Mamba2: _on_slots(scan),
}
