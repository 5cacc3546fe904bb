"""Paged attention.

A cache's entries are [keys and values, slots, heads, head_dim], in fp16, or in int8 with a scale
for each head of each slot. All the queries that share a KV head are the rows of one product, so
that they read it once.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from anybit.backends.torch.attention import LARGEST_HALF, Caches, LayerCache
from anybit.backends.triton import overlap, tilings
from anybit.backends.triton.launch import launch, power_of_two, vendor
from anybit.ir.attention import Attention
from anybit.ir.batch import Batch
from anybit.ir.nodes import Op
from anybit.ir.step import PAGE_TOKENS

_TOKENS = 8  # for each program of the kernels that treat tokens alone
_PROGRAMS = 256
_MOST_SPLITS = 16


@triton.jit
def _tokens(count, T: tl.constexpr):
    """[T, 1]. Those past the end repeat the last one's work, which needs no mask."""
    return tl.minimum(tl.program_id(0) * T + tl.arange(0, T)[:, None], count - 1).to(tl.int64)


@triton.jit
def _store_heads(
    x, entries, scales, at, HEAD_DIM: tl.constexpr, D: tl.constexpr, LIMIT: tl.constexpr
):
    dims = tl.arange(0, D)[None, :]
    values = tl.load(x + dims, dims < HEAD_DIM, 0.0)
    values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-20) / 127
        tl.store(scales + at, scale)
        values = tl.floor(values / scale + 0.5)
    tl.store(entries + at * HEAD_DIM + dims, values.to(entries.dtype.element_ty), dims < HEAD_DIM)


@triton.jit(do_not_specialize=["count", "slot_count"])
def _store(
    k,
    v,
    slots,
    entries,
    scales,
    count,
    k_stride,
    v_stride,
    slot_count,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D: tl.constexpr,
    LIMIT: tl.constexpr,
    T: tl.constexpr,
):
    overlap.wait()
    tokens, head = _tokens(count, T), tl.program_id(1)
    own = tl.load(slots + tokens)
    keys, values = k + tokens * k_stride + head * HEAD_DIM, v + tokens * v_stride + head * HEAD_DIM
    _store_heads(keys, entries, scales, own * HEADS + head, HEAD_DIM, D, LIMIT)
    _store_heads(values, entries, scales, (slot_count + own) * HEADS + head, HEAD_DIM, D, LIMIT)


@triton.jit
def _load(start, at, present, first, HEAD_DIM: tl.constexpr, C: tl.constexpr):
    """C dimensions of some heads. Those not `present` may never have been written."""
    dims = first + tl.arange(0, C)[None, :]
    return tl.load(start + at[:, None] + dims, present[:, None] & (dims < HEAD_DIM), 0)


@triton.jit(do_not_specialize=["slot_count", "window", "tiles"])
def _attend(
    q,
    entries,
    scales,
    positions,
    span_starts,
    span_pages,
    pages,
    out,
    weights,
    q_stride,
    slot_count,
    window,
    tiles,
    scale,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    C: tl.constexpr,
    Q: tl.constexpr,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Q of a span's queries, over one split of the positions that they see, N at a time.

    A head wider than C is cut into parts of that width, and a program writes one of them.
    out: [token, head, split, head_dim]. weights: [token, head, split], the log of each one's sum.
    """
    overlap.wait()
    PARTS: tl.constexpr = (HEAD_DIM + C - 1) // C
    span, split = tl.program_id(0) // tiles, tl.program_id(2)
    head, first_dim = tl.program_id(1) // PARTS, tl.program_id(1) % PARTS * C
    first_row = tl.load(span_starts + span)
    count = (tl.load(span_starts + span + 1) - first_row).to(tl.int32)
    first_position = tl.load(positions + first_row).to(tl.int32)
    pages += tl.load(span_pages + span)
    q += first_row * q_stride
    first_query = tl.program_id(0) % tiles * Q
    index = first_query + tl.arange(0, Q)
    tokens, own_heads = index // GROUP, head * GROUP + index % GROUP
    starts, real = tokens * q_stride + own_heads * HEAD_DIM, tokens < count
    if PARTS == 1:
        queries = (_load(q, starts, real, 0, HEAD_DIM, C) * scale).to(tl.float16)

    oldest = tl.maximum(first_position + first_query // GROUP + 1 - window, 0)
    end = first_position + tl.minimum((first_query + Q - 1) // GROUP + 1, count)
    end = tl.where(first_query // GROUP < count, end, oldest)  # a tile past a short span
    share = tl.cdiv(end - oldest, N * SPLITS) * N
    end = tl.minimum(end, oldest + (split + 1) * share)
    top = tl.full([Q], -1e30, tl.float32)
    total = tl.zeros([Q], tl.float32)
    sums = tl.zeros([Q, C], tl.float32)
    unit = 1e-30  # of int8 values: the largest scale so far, which keeps their shares within fp16
    for first in range(oldest + split * share, end, N):
        seen = first + tl.arange(0, N)
        present = seen < end
        key_at = (tl.load(pages + seen // PAGE, present, 0) * PAGE + seen % PAGE) * HEADS + head
        value_at = key_at + slot_count.to(tl.int64) * HEADS
        scores = tl.zeros([Q, N], tl.float32)
        for dim in range(0, HEAD_DIM, C):
            if PARTS > 1:
                queries = (_load(q, starts, real, dim, HEAD_DIM, C) * scale).to(tl.float16)
            keys = _load(entries, key_at * HEAD_DIM, present, dim, HEAD_DIM, C).to(tl.float16)
            scores = tl.dot(queries, tl.trans(keys), scores)
        if scales is not None:
            scores *= tl.load(scales + key_at, present, 0.0)[None, :]
        if SOFTCAP != 0:
            scores = SOFTCAP * (1 - 2 / (tl.exp(tl.minimum(2 * scores / SOFTCAP, 80.0)) + 1))
        ages = (first_position + tokens)[:, None] - seen[None, :]
        scores = tl.where((ages >= 0) & (ages < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * fade + tl.sum(shares, 1)
        if scales is not None:
            value_scales = tl.load(scales + value_at, present, 0.0)
            new_unit = tl.maximum(unit, tl.max(value_scales))
            shares, fade = shares * (value_scales / new_unit)[None, :], fade * (unit / new_unit)
            unit = new_unit
        values = _load(entries, value_at * HEAD_DIM, present, first_dim, HEAD_DIM, C)
        sums = tl.dot(shares.to(tl.float16), values.to(tl.float16), sums * fade[:, None])
    if scales is not None:
        sums *= unit
    total = tl.maximum(total, 1e-30)  # for a split that saw nothing
    at = ((first_row + tokens) * HEADS * GROUP + own_heads) * SPLITS + split
    dims = first_dim + tl.arange(0, C)[None, :]
    mask = real[:, None] & (dims < HEAD_DIM)
    tl.store(out + at[:, None] * HEAD_DIM + dims, sums / total[:, None], mask)
    if SPLITS > 1:
        tl.store(weights + at, top + tl.log(total), real)


@triton.jit
def _merge(partials, weights, out, HEAD_DIM: tl.constexpr, D: tl.constexpr, SPLITS: tl.constexpr):
    overlap.wait()
    query, dims = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    at = query * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(weights + at)
    shares = tl.exp(logs - tl.max(logs))
    values = tl.load(partials + at[:, None] * HEAD_DIM + dims, dims[None, :] < HEAD_DIM, 0.0)
    merged = tl.sum(values * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + query * HEAD_DIM + dims, merged, dims < HEAD_DIM)


def attention(
    batch: Batch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int,
    softcap: float | None,
    cache: LayerCache,
) -> Tensor:
    """Stores k and v, then attends. It reads nothing back from the GPU, so it can be captured."""
    _, slot_count, heads, head_dim = cache.entries.shape
    count, group, padded = len(q), q.shape[1] // k.shape[1], max(16, power_of_two(head_dim))
    launch(
        _store,
        (-(-count // _TOKENS), heads),
        *(k, v, batch.slots, cache.entries, cache.scales, count, k.stride(0), v.stride(0)),
        *(slot_count, heads, head_dim, padded, LARGEST_HALF, _TOKENS),
        early=True,
    )
    t = tilings.attention(padded, batch.longest_span * group)
    tiles, spans = -(-batch.longest_span * group // t.queries), len(batch.span_pages)
    grid = spans * tiles, heads * -(-head_dim // t.dims)
    # Decoding has too few queries to fill a GPU, so their positions are split among programs.
    wanted = min(_PROGRAMS // (grid[0] * grid[1]), window // (2 * t.positions), _MOST_SPLITS)
    splits = power_of_two(wanted) if tiles == 1 and t.queries == 16 else 1
    out = q.new_empty(q.shape)
    partials = out if splits == 1 else q.new_empty(count, heads * group, splits, head_dim)
    weights = None if splits == 1 else q.new_empty(count, heads * group, splits)
    launch(
        _attend,
        (*grid, splits),
        *(q, cache.entries, cache.scales, batch.positions, batch.span_starts, batch.span_pages),
        *(batch.pages, partials, weights, q.stride(0), slot_count, window, tiles, float(scale)),
        *(float(softcap or 0), heads, group, head_dim, PAGE_TOKENS),
        *(t.dims, t.queries, t.positions, splits),
        num_warps=t.warps,
        num_stages=t.stages,
        early=True,
        # Left alone, ptxas spills a few registers to reach a round number of them.
        **{"maxnreg": 255} if vendor() == "cuda" else {},
    )
    if splits > 1:
        arguments = partials, weights, out, head_dim, padded, splits
        launch(_merge, (count * heads * group,), *arguments, early=True)
    return out


def _attention(
    op: Attention, caches: Caches, batch: Batch, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    window, cache = caches.window(op), caches.layers[op.cache]
    return attention(batch, q, k, v, op.scale, window, op.softcap, cache)


OPERATIONS: dict[type[Op], Callable[..., Tensor]] = {Attention: _attention}
