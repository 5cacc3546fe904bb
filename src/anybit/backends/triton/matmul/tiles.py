"""Kernels that decode a tile of weights in registers: products on the matrix cores, and lookups.

Weights are the left operand of each product, since that is the one that may come from registers,
and since the tokens can then be as few as 16.
"""

import triton
import triton.language as tl

from anybit.backends.triton import overlap
from anybit.backends.triton.unpacking import decode


@triton.jit
def _unit(packed, operand, L: tl.constexpr):
    """Only fp16 is too narrow for weights as they are."""
    return decode.unit(packed, L) if operand.dtype.element_ty == tl.float16 else 1.0


@triton.jit
def _operand(weights, DTYPE: tl.constexpr, L: tl.constexpr):
    tile = weights.to(DTYPE)
    if L.native and L.permute == "prmt" and tl.float32 != DTYPE:
        # If Triton can trace an operand back to bytes, it lays out both operands for bytes, and
        # loses `ldmatrix`. It cannot see through this copy, which ptxas then removes.
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, 2)
    return tile


@triton.jit
def _add_product(sums, a, b, PRECISION: tl.constexpr):
    if PRECISION == "tf32x3":
        # NVIDIA's matrix cores truncate as they add, a bias that grows with K and would show in
        # fp32. So the sum is kept outside them, by an fma, since Triton would fold an add back in.
        sums = tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, sums)
    else:
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
    return sums


@triton.jit(do_not_specialize=["count"])
def product(
    x,
    packed,
    bias,
    y,
    count,
    L: tl.constexpr,
    PRECISION: tl.constexpr,
    R: tl.constexpr,
    B: tl.constexpr,
    T: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """y[split, token, row], over that split's share of K. A tile is R rows by T tokens."""
    overlap.wait()
    # Neighbouring programs share their rows, which are then read from memory once.
    token_tiles, split = tl.cdiv(count, T), tl.program_id(1)
    first_row = tl.program_id(0) // token_tiles * R
    tokens = tl.program_id(0) % token_tiles * T + tl.arange(0, T)[None, :].to(tl.int64)
    rows, unit = decode.row_indices(first_row, R, L), _unit(packed, x, L)
    terms = decode.row_terms(packed, rows, L)
    SPAN: tl.constexpr = (L.blocks + B * SPLITS - 1) // (B * SPLITS) * B
    sums = tl.zeros([R, T], tl.float32)
    for step in range(0, SPAN, B):
        first = split * SPAN + step
        blocks, cols = decode.block_indices(first, B, L), first * 32 + tl.arange(0, B * 32)[:, None]
        inputs = tl.load(x + tokens * L.cols + cols, (tokens < count) & (cols < L.cols), 0.0)
        weights = decode.weights(packed, rows, blocks, terms, 1 / unit, L, False)
        sums = _add_product(sums, _operand(weights, inputs.dtype, L), inputs, PRECISION)
    sums, outputs = sums * unit, first_row + tl.arange(0, R)[:, None]
    if bias is not None:
        sums += tl.load(bias + outputs, outputs < L.rows).to(tl.float32)
    at = (split * count + tokens) * L.rows + outputs
    tl.store(y + at, sums, (tokens < count) & (outputs < L.rows))


@triton.jit(do_not_specialize=["count"])
def add_splits(partials, bias, y, count, ROWS: tl.constexpr, SPLITS: tl.constexpr, R: tl.constexpr):
    """In a fixed order, so that a result is the same each time, which atomics would not give."""
    overlap.wait()
    rows, token = tl.program_id(0) * R + tl.arange(0, R), tl.program_id(1)
    sums = tl.zeros([R], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partials + (split * count + token) * ROWS + rows, rows < ROWS)
    if bias is not None:
        sums += tl.load(bias + rows, rows < ROWS).to(tl.float32)
    tl.store(y + token * ROWS + rows, sums, rows < ROWS)


@triton.jit(do_not_specialize=["count"])
def transposed_product(
    y,
    packed,
    x,
    count,
    L: tl.constexpr,
    PRECISION: tl.constexpr,
    R: tl.constexpr,
    B: tl.constexpr,
    T: tl.constexpr,
):
    """x = y @ weights, which is the input's gradient. A tile is T tokens by B blocks."""
    token_tiles = tl.cdiv(count, T)
    first_block = tl.program_id(0) // token_tiles * B
    tokens = tl.program_id(0) % token_tiles * T + tl.arange(0, T)[:, None].to(tl.int64)
    blocks, unit = decode.block_indices(first_block, B, L), _unit(packed, y, L)
    sums = tl.zeros([T, B * 32], tl.float32)
    for first in range(0, L.rows, R):
        rows, outputs = decode.row_indices(first, R, L), first + tl.arange(0, R)[None, :]
        given = tl.load(y + tokens * L.rows + outputs, (tokens < count) & (outputs < L.rows), 0.0)
        terms = decode.row_terms(packed, rows, L)
        weights = decode.weights(packed, rows, blocks, terms, 1 / unit, L, False)
        sums = _add_product(sums, given, _operand(weights, given.dtype, L), PRECISION)
    cols = first_block * 32 + tl.arange(0, B * 32)[None, :]
    tl.store(x + tokens * L.cols + cols, sums * unit, (tokens < count) & (cols < L.cols))


@triton.jit(do_not_specialize=["count"])
def look_up_rows(indices, packed, out, count, L: tl.constexpr, R: tl.constexpr, B: tl.constexpr):
    """out[i] = weights[indices[i]]. An index out of range reads the nearest row, not past it."""
    ACROSS: tl.constexpr = (L.blocks + B - 1) // B
    first, first_block = tl.program_id(0).to(tl.int64) // ACROSS * R, tl.program_id(0) % ACROSS * B
    wanted = tl.load(indices + tl.minimum(first + tl.arange(0, R)[:, None, None], count - 1))
    rows = tl.minimum(tl.maximum(wanted, 0), L.rows - 1)
    blocks, terms = decode.block_indices(first_block, B, L), decode.row_terms(packed, rows, L)
    weights = decode.weights(packed, rows, blocks, terms, 1.0, L, True)
    at, cols = first + tl.arange(0, R)[:, None], first_block * 32 + tl.arange(0, B * 32)[None, :]
    tl.store(out + at * L.cols + cols, weights, (at < count) & (cols < L.cols))


@triton.jit(do_not_specialize=["first_row", "first_block"])
def expand(
    packed,
    out,
    first_row,
    first_block,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    R: tl.constexpr,
    B: tl.constexpr,
):
    """A part of the weights, [ROWS, COLS], for the vendor's own product."""
    ACROSS: tl.constexpr = (COLS + 32 * B - 1) // (32 * B)
    row, block = tl.program_id(0) // ACROSS * R, tl.program_id(0) % ACROSS * B
    rows = tl.minimum(first_row + row + tl.arange(0, R)[:, None, None], L.rows - 1)
    if L.huge:
        rows = rows.to(tl.int64)
    blocks, terms = (
        decode.block_indices(first_block + block, B, L),
        decode.row_terms(packed, rows, L),
    )
    weights = decode.weights(packed, rows, blocks, terms, 1 / _unit(packed, out, L), L, False)
    at, cols = row + tl.arange(0, R)[:, None], block * 32 + tl.arange(0, B * 32)[None, :]
    tl.store(out + at * COLS + cols, weights, (at < ROWS) & (cols < COLS))
