"""Runs of tokens through matrices of one format, in one launch."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from anybit.backends.triton import launch, tilings
from anybit.backends.triton.matmul import rotation, tiles
from anybit.backends.triton.matmul.products import ROUNDED, Layer, precision


@triton.jit(do_not_specialize=["runs"])
def grouped_product(
    x,
    table,
    y,
    runs,
    L: tl.constexpr,
    PRECISION: tl.constexpr,
    R: tl.constexpr,
    B: tl.constexpr,
    T: tl.constexpr,
):
    """table: [3, runs] of each matrix's address, its first token and its count of tokens."""
    entry = table + tl.program_id(2)
    packed = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.uint8)), 16)
    first, count = tl.load(entry + runs), tl.load(entry + 2 * runs).to(tl.int32)
    if tl.program_id(0) < tl.cdiv(L.rows, R) * tl.cdiv(count, T):
        inputs, outputs = x + first * L.cols, y + first * L.rows
        tiles.product(inputs, packed, None, outputs, count, L, PRECISION, R, B, T, 1)


def multiply(layers: Sequence[Layer], x: Tensor, counts: Sequence[int], exact: bool) -> Tensor:
    layout, wide = layers[0].layout, exact and x.dtype is torch.float32
    y, most = x.new_empty(len(x), layout.rows), max(counts)
    if most:
        dtype = x.dtype if wide or x.itemsize == 2 else ROUNDED
        columns = [each.packed.data_ptr() for each in layers], [0, *accumulate(counts[:-1])], counts
        # XPU's addresses use all 64 bits.
        table = torch.tensor(columns, dtype=torch.uint64, device="cpu").view(torch.int64)
        table = table.to(x.device)
        if layout.table == "trellis":
            choices = torch.repeat_interleave(table[2], output_size=len(x))
            x = rotation.inputs_of_chosen(layout, table[0], choices, x, dtype)
        x = x.to(dtype)
        t = tilings.large_batch(layout, 16 if most <= 32 else 64, wide)[0]
        launch.launch(
            grouped_product,
            (-(-layout.rows // t.rows) * -(-most // t.tokens), 1, len(layers)),
            *(x, table, y, len(layers), layout, precision(x)),
            *(t.rows, t.blocks, t.tokens),
            num_warps=t.warps,
            num_stages=t.stages,
        )
    return y
