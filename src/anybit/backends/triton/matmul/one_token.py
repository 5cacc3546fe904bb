"""The product for one token, which memory bounds: it has about 5 instructions to spend on a weight.

A program takes R rows and splits K among its threads, a block each. A thread converts its 32
inputs once for all R rows, multiplies in fp32, and applies each scale once. The threads' sums meet
in one reduction at the end, so there is one launch and no atomic.
"""

import triton
import triton.language as tl

from anybit.backends.triton import overlap
from anybit.backends.triton.unpacking import decode


@triton.jit
def _eight(x, first, COLS: tl.constexpr, EVEN: tl.constexpr):
    """x[first + n] for n below 8, as eight tensors in fp32, from loads of 16 bytes."""
    RUN: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    values = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, 8, RUN):
        cols = first + start + tl.arange(0, RUN)[None, None, :]
        run = tl.load(x + cols) if EVEN else tl.load(x + cols, cols < COLS, 0.0)
        run = run.to(tl.float32)
        if RUN == 4:
            values += decode.apart(run)
        else:
            even, odd = run.reshape(1, first.shape[1], 4, 2).split()
            e, o = decode.apart(even), decode.apart(odd)
            values += (e[0], o[0], e[1], o[1], e[2], o[2], e[3], o[3])
    return values


@triton.jit
def _row_sums(x, packed, first_row, L: tl.constexpr, R: tl.constexpr, B: tl.constexpr):
    rows = decode.row_indices(first_row, R, L)
    table, row_scale, row_offset = decode.row_terms(packed, rows, L)
    blocks = decode.block_indices(0, B, L)
    codes = decode.planes(packed, rows, blocks, L)
    next_scale, next_offset = decode.group_terms(packed, rows, blocks, L)
    if L.permute == "prmt":
        table = decode.in_each_thread(packed, table, B, L)
    sums = tl.zeros([R, B, 1], tl.float32)
    shifts = tl.zeros([R, B, 1], tl.float32)
    for first in tl.range(0, L.blocks, B, num_stages=1):
        a, b = decode.entry_bytes(codes, table, L)
        scale, offset = next_scale, next_offset
        if L.blocks > B:  # the next pass's loads travel while this one computes
            blocks = decode.block_indices(first + B, B, L)
            codes = decode.planes(packed, rows, blocks, L)
            next_scale, next_offset = decode.group_terms(packed, rows, blocks, L)
        cols = (first + tl.arange(0, B)[None, :, None]) * 32
        words = ()  # type: tuple[tl.tensor, ...]
        for word in tl.static_range(4):
            words += (_eight(x, cols + 8 * word, L.cols, L.cols % (32 * B) == 0),)
        products = tl.zeros([R, B, 4], tl.float32)
        totals = tl.zeros([1, B, 4], tl.float32)
        for n in tl.static_range(8):
            inputs = tl.join(tl.join(words[0][n], words[2][n]), tl.join(words[1][n], words[3][n]))
            inputs = inputs.reshape(1, B, 4)
            products = tl.fma(decode.entry(packed, a, b, table, n, L), inputs, products)
            totals += inputs
        product, total = tl.sum(products, 2, keep_dims=True), tl.sum(totals, 2, keep_dims=True)
        if L.bias != 0:
            product -= L.bias * total
        sums = tl.fma(product, scale, sums)
        if L.offsets:
            shifts = tl.fma(total, offset, shifts)
    sums *= row_scale
    if L.offsets:
        sums = tl.fma(shifts, row_offset, sums)
    return tl.sum(tl.sum(sums, 2), 1)


@triton.jit
def one_token(x, packed, bias, y, L: tl.constexpr, R: tl.constexpr, B: tl.constexpr):
    overlap.wait()
    first = tl.program_id(0) * R
    sums, rows = _row_sums(x, packed, first, L, R, B), first + tl.arange(0, R)
    if bias is not None:
        sums += tl.load(bias + rows, rows < L.rows).to(tl.float32)
    tl.store(y + rows, sums, rows < L.rows)


@triton.jit
def _chosen(addresses, choices, DTYPE: tl.constexpr):
    address = tl.load(addresses + tl.load(choices + tl.program_id(1)))
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def chosen_quantized(
    x, addresses, choices, y, SHARE: tl.constexpr, L: tl.constexpr, R: tl.constexpr, B: tl.constexpr
):
    """y[i] = expert choices[i] times x[i // SHARE]. The choice stays on the GPU, for capture."""
    first, index = tl.program_id(0) * R, tl.program_id(1)
    packed, rows = _chosen(addresses, choices, tl.uint8), first + tl.arange(0, R)
    sums = _row_sums(x + index // SHARE * L.cols, packed, first, L, R, B)
    tl.store(y + index * L.rows + rows, sums, rows < L.rows)


@triton.jit
def chosen_dense(
    x,
    addresses,
    choices,
    y,
    SHARE: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
):
    """The same, for experts that are float matrices."""
    rows, index = tl.program_id(0) * R + tl.arange(0, R), tl.program_id(1)
    starts = _chosen(addresses, choices, DTYPE) + tl.minimum(rows, ROWS - 1).to(tl.int64) * COLS
    sums = tl.zeros([R, C], tl.float32)
    for first in range(0, COLS, C):
        cols = first + tl.arange(0, C)[None, :]
        weights = tl.load(starts[:, None] + cols, cols < COLS, 0.0).to(tl.float32)
        sums = tl.fma(weights, tl.load(x + index // SHARE * COLS + cols, cols < COLS, 0.0), sums)
    tl.store(y + index * ROWS + rows, tl.sum(sums, 1), rows < ROWS)
