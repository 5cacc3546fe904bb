"""The product for many tokens on NVIDIA's matrix cores, with weights that never leave registers.

A thread decodes whole blocks, and the matrix cores want it to hold every fourth pair of columns.
Rather than move the weights, the kernel reads the input's columns in the order that they have.
"""

import triton
import triton.language as tl

from anybit.backends.triton import overlap
from anybit.backends.triton.unpacking import pairs, warp


@triton.jit
def _columns():
    """Of four blocks: the first pair of each, then the second pair of each, and so on."""
    place = tl.arange(0, 128)
    return tl.max_contiguous(tl.multiple_of(place // 2 % 4 * 32 + place // 8 * 2 + place % 2, 2), 2)


@triton.jit(do_not_specialize=["count"])
def reorder(x, out, count, COLS: tl.constexpr, T: tl.constexpr):
    """Does so once for all programs, and rounds the input. It pads with zeros to 128 columns."""
    overlap.wait()
    STEPS: tl.constexpr = (COLS + 127) // 128
    tokens = tl.program_id(0) // STEPS * T + tl.arange(0, T)[:, None].to(tl.int64)
    cols = tl.program_id(0) % STEPS * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + tokens * COLS + cols, (tokens < count) & (cols < COLS), 0.0)
    values = values.reshape(T, 4, 16, 2).permute(0, 2, 1, 3).reshape(T, 128)
    tl.store(out + tokens * (STEPS * 128) + cols, values, tokens < count)


@triton.jit
def _fetch(packed, rows, blocks, L: tl.constexpr):
    fetched = ()
    for r in tl.static_range(len(rows)):
        fetched += (pairs.fetch(packed, rows[r], blocks, L),)
    return fetched


@triton.jit
def _tile(fetched, rows, present, L: tl.constexpr, HALF: tl.constexpr, W: tl.constexpr):
    """[R, 128]. The reshaping only names what each thread holds."""
    values = ()
    for r in tl.static_range(len(rows)):
        block = pairs.block_pairs(fetched[r], rows[r], present, L, HALF)
        for p in tl.static_range(16):
            values += warp.halves(block[p], HALF)
    tile = warp.stack(values).reshape(W, 8, 4, len(rows) // 2, 2, 16, 2)
    return tile.permute(3, 0, 4, 1, 5, 2, 6).reshape(len(rows) * 8 * W, 128)


@triton.jit(do_not_specialize=["count"])
def many_tokens(
    x,
    packed,
    bias,
    y,
    count,
    L: tl.constexpr,
    REORDERED: tl.constexpr,
    R: tl.constexpr,
    T: tl.constexpr,
    SPLITS: tl.constexpr,
    W: tl.constexpr,
):
    """y[split, token, row], over that split's share of K. A tile is R rows by T tokens."""
    HALF: tl.constexpr = x.dtype.element_ty
    SPAN: tl.constexpr = (L.blocks + 4 * SPLITS - 1) // (4 * SPLITS) * 4
    COLS: tl.constexpr = (L.cols + 127) // 128 * 128 if REORDERED else L.cols
    # Neighbouring programs share their rows, which are then read from memory once.
    token_tiles, split = tl.cdiv(count, T), tl.program_id(1)
    first_row = tl.program_id(0) // token_tiles * R
    overlap.wait()
    tokens = tl.program_id(0) % token_tiles * T + tl.arange(0, T)[None, :]
    starts = x + tl.minimum(tokens, count - 1).to(tl.int64) * COLS
    thread = tl.arange(0, 32 * W)
    rows = ()
    for r in tl.static_range(R // (8 * W)):
        own = r // 2 * 16 * W + thread // 32 * 16 + r % 2 * 8 + thread % 32 // 4
        rows += (pairs.open_row(packed, first_row + own, L, HALF)[0],)
    fetched = _fetch(packed, rows, split * SPAN + thread % 4, L)
    sums = tl.zeros([R, T], tl.float32)
    for step in range(0, SPAN, 4):
        first = split * SPAN + step
        cols = first * 32 + (tl.arange(0, 128) if REORDERED else _columns())[:, None]
        if L.cols == SPAN * SPLITS * 32:
            inputs, present = tl.load(starts + cols), True
        else:
            inputs, present = (
                tl.load(starts + cols, cols < COLS, 0.0),
                first + thread % 4 < L.blocks,
            )
        coming = _fetch(packed, rows, first + 4 + thread % 4, L)
        sums = tl.dot(_tile(fetched, rows, present, L, HALF, W), inputs, sums)
        fetched = coming
    outputs = first_row + tl.arange(0, R)[:, None]
    sums *= pairs.open_row(packed, outputs, L, HALF)[1]
    if bias is not None:
        sums += tl.load(bias + outputs, outputs < L.rows).to(tl.float32)
    at = (split * count + tokens.to(tl.int64)) * L.rows + outputs
    tl.store(y + at, sums, (tokens < count) & (outputs < L.rows))
