"""The product for a few tokens on NVIDIA's matrix cores, which memory bounds.

The order of columns does not matter to a sum. So four neighbouring threads each take a whole block
of a row, as it lies in memory, and the same block of a token. Nothing passes through shared memory
until the program's warps, which split K, add their sums.
"""

import triton
import triton.language as tl

from anybit.backends.triton import overlap
from anybit.backends.triton.unpacking import pairs, warp


@triton.jit
def _inputs(x, HALF: tl.constexpr):
    """A block, as 16 pairs."""
    words, result = x.to(tl.pointer_type(tl.uint32)), ()
    WORDS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
    for at in tl.static_range(0, WORDS, 4):
        four = warp.load(words + at, 4, False)
        if x.dtype.element_ty == tl.float32:
            for n in tl.static_range(0, 4, 2):
                a, b = (
                    four[n].to(tl.float32, bitcast=True),
                    four[n + 1].to(tl.float32, bitcast=True),
                )
                result += (warp.pair(a, b, HALF),)
        else:
            result += four
    return result


@triton.jit
def _fetch(packed, rows, blocks, L: tl.constexpr, U: tl.constexpr, W: tl.constexpr):
    fetched = ()
    for u in tl.static_range(U):
        for r in tl.static_range(len(rows)):
            fetched += (pairs.fetch(packed, rows[r], blocks + u * 4 * W, L),)
    return fetched


@triton.jit
def _add_pass(
    sums,
    tokens,
    fetched,
    rows,
    first,
    L: tl.constexpr,
    HALF: tl.constexpr,
    W: tl.constexpr,
    LAST: tl.constexpr,
):
    """`sums` has four for each 16 rows and 8 tokens."""
    U: tl.constexpr = len(fetched) // len(rows)
    for u in tl.static_range(U):
        blocks, present = first + u * 4 * W, True
        if LAST and L.blocks % (4 * W * U) != 0:
            blocks, present = tl.minimum(blocks, L.blocks - 1), blocks < L.blocks
        inputs, added = (), ()
        for n in tl.static_range(len(tokens)):
            inputs += (_inputs(tokens[n] + blocks * 32, HALF),)
        for r in tl.static_range(0, len(rows), 2):
            upper = pairs.block_pairs(fetched[u * len(rows) + r], rows[r], present, L, HALF)
            lower = pairs.block_pairs(fetched[u * len(rows) + r + 1], rows[r + 1], present, L, HALF)
            for n in tl.static_range(len(tokens)):
                four, b = sums[r // 2 * len(tokens) + n], inputs[n]
                for p in tl.static_range(0, 16, 2):
                    four = warp.mma(
                        upper[p], lower[p], upper[p + 1], lower[p + 1], b[p], b[p + 1], four, HALF
                    )
                added += (four,)
        sums = added
    return sums


@triton.jit
def _rows_of_product(
    x,
    packed,
    bias,
    y,
    count,
    first_row,
    L: tl.constexpr,
    HALF: tl.constexpr,
    R: tl.constexpr,
    B: tl.constexpr,
    T: tl.constexpr,
    W: tl.constexpr,
    AHEAD: tl.constexpr,
):
    if AHEAD > 0:
        pairs.prefetch(packed, first_row, R, AHEAD, L, W)
    overlap.wait()
    thread = tl.arange(0, 32 * W)
    own, blocks = thread % 32 // 4, thread // 32 * 4 + thread % 4
    rows, factors, tokens, sums = (), (), (), ()
    for r in tl.static_range(0, R, 8):
        row, factor = pairs.open_row(packed, first_row + r + own, L, HALF)
        rows += (row,)
        factors += (factor,)
    for t in tl.static_range(0, T, 8):
        tokens += (x + tl.minimum(t + own, count - 1) * L.cols,)
    zeros = tl.zeros([32 * W], tl.float32)
    for _ in tl.static_range(R // 16 * T // 8):
        sums += ((zeros, zeros, zeros, zeros),)

    U: tl.constexpr = B // (4 * W)
    LAST: tl.constexpr = (L.blocks - 1) // B * B
    fetched = _fetch(packed, rows, blocks, L, U, W)
    for first in tl.range(0, LAST, B, num_stages=1):
        coming = _fetch(packed, rows, first + B + blocks, L, U, W)
        sums = _add_pass(sums, tokens, fetched, rows, first + blocks, L, HALF, W, False)
        fetched = coming
    sums = _add_pass(sums, tokens, fetched, rows, LAST + blocks, L, HALF, W, True)

    scaled = ()
    for tile in tl.static_range(len(sums)):
        for n in tl.static_range(4):
            scaled += (sums[tile][n] * factors[tile // (T // 8) * 2 + n // 2],)
    total = tl.sum(warp.stack(scaled).reshape(W, 32, len(scaled)), 0)
    lane, index = tl.arange(0, 32)[:, None], tl.arange(0, len(scaled))[None, :]
    outputs = first_row + index // (T // 2) * 16 + index // 2 % 2 * 8 + lane // 4
    token = index // 4 % (T // 8) * 8 + lane % 4 * 2 + index % 2
    if bias is not None:
        total += tl.load(bias + outputs, outputs < L.rows).to(tl.float32)
    tl.store(y + token * L.rows + outputs, total, (token < count) & (outputs < L.rows))


@triton.jit
def _if_within(
    x,
    packed,
    bias,
    y,
    count,
    first,
    L: tl.constexpr,
    HALF: tl.constexpr,
    R: tl.constexpr,
    B: tl.constexpr,
    T: tl.constexpr,
    W: tl.constexpr,
    AHEAD: tl.constexpr,
):
    if (first >= 0) & (first < L.rows):
        _rows_of_product(x, packed, bias, y, count, first, L, HALF, R, B, T, W, AHEAD)
    return first - (L.rows + R - 1) // R * R


@triton.jit(do_not_specialize=["count"])
def few_tokens(
    xs,
    matrices,
    biases,
    ys,
    count,
    L0: tl.constexpr,
    L1: tl.constexpr,
    L2: tl.constexpr,
    HALF: tl.constexpr,
    R: tl.constexpr,
    B: tl.constexpr,
    T: tl.constexpr,
    W: tl.constexpr,
    AHEAD: tl.constexpr,
):
    """Several matrices may share the launch. A program takes R rows of one, B blocks at a time,
    with W warps."""
    first = tl.program_id(0) * R
    first = _if_within(
        xs[0], matrices[0], biases[0], ys[0], count, first, L0, HALF, R, B, T, W, AHEAD
    )
    if L1 is not None:
        first = _if_within(
            xs[1], matrices[1], biases[1], ys[1], count, first, L1, HALF, R, B, T, W, AHEAD
        )
    if L2 is not None:
        _if_within(xs[2], matrices[2], biases[2], ys[2], count, first, L2, HALF, R, B, T, W, AHEAD)
