"""Chooses a kernel and its tiling for each product, and launches it. Arguments are already checked,
and contiguous."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from anybit.backends.triton import launch, tilings
from anybit.backends.triton.layout import Layout
from anybit.backends.triton.matmul import (
    expansion,
    few_tokens,
    integer,
    many_tokens,
    one_token,
    rotation,
    rounding,
    tiles,
)
from anybit.backends.triton.tuning import Tiling, choose

# What fp32 inputs are rounded to for the matrix cores. The interpreter computes bf16 wrongly.
ROUNDED = torch.float16 if launch.INTERPRETED else torch.bfloat16
_HALVES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_MOST_SHARED = 3  # matrices in one launch


class Layer(NamedTuple):
    layout: Layout
    packed: Tensor
    bias: Tensor | None


def forward(layers: Sequence[Layer], x: Tensor, exact: bool) -> list[Tensor]:
    """x times each layer."""
    if x.numel() <= x.shape[-1] or not needs_steps(x, exact):  # one token is multiplied in fp32
        return _forward(layers, x, exact, x.dtype)
    halves, steps = rounding.to_float16(x)
    sums = _forward([each._replace(bias=None) for each in layers], halves, exact, torch.float32)
    both = zip(sums, layers, strict=True)
    return [rounding.restored(own, steps, layer.bias, x.dtype) for own, layer in both]


def needs_steps(x: Tensor, exact: bool) -> bool:
    """Whether x would meet the matrix cores as bf16, on a GPU that has only fp16."""
    is_bfloat16 = x.dtype is torch.bfloat16 or (x.dtype is torch.float32 and not exact)
    return is_bfloat16 and launch.is_turing(x.device)


def _forward(layers: Sequence[Layer], x: Tensor, exact: bool, result: torch.dtype) -> list[Tensor]:
    ys = [x.new_empty(*x.shape[:-1], each.layout.rows, dtype=result) for each in layers]
    count, half = x.numel() // x.shape[-1], ROUNDED if x.dtype is torch.float32 else x.dtype
    if not count:
        return ys
    dtype, few = x.dtype if exact else half, tilings.FEW_TOKENS
    if launch.is_turing(x.device):
        dtype, half, few = x.dtype, torch.float16, tilings.FEW_TOKENS_ON_TURING
    xs, is_nvidia = _inputs(layers, x, dtype), launch.vendor() == "cuda"
    if is_nvidia and dtype is half and count <= few and all(map(_in_blocks, xs)):
        for first in range(0, len(layers), _MOST_SHARED):
            some = slice(first, first + _MOST_SHARED)
            _few_tokens(layers[some], xs[some], half, ys[some], count)
        return ys
    for given in dict.fromkeys(xs):
        own = [index for index, each in enumerate(xs) if each is given]
        if not exact and integer.is_suited(layers[own[0]].layout, count, x.device):
            integer.product(*layers[own[0]], given, ys[own[0]].view(count, -1))  # its own rotation
        else:
            _one_by_one([layers[n] for n in own], given, dtype, [ys[n] for n in own], count)
    return ys


def _inputs(layers: Sequence[Layer], x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """What each layer's kernel reads: x itself, or for a trellis its rotation, in `dtype`."""
    trellises = [each for each in layers if each.layout.table == "trellis"]
    if not trellises:
        return [x] * len(layers)
    layouts, matrices, _ = zip(*trellises, strict=True)
    rotated = iter(rotation.inputs(layouts, matrices, x, dtype))
    return [next(rotated) if each.layout.table == "trellis" else x for each in layers]


def _in_blocks(x: Tensor) -> bool:
    """Whether a block is whole loads."""
    return x.shape[-1] % 32 == 0 and x.data_ptr() % 16 == 0


def _one_by_one(
    layers: Sequence[Layer], x: Tensor, dtype: torch.dtype, ys: Sequence[Tensor], count: int
) -> None:
    """They share the rounding of x to `dtype`."""
    wide = dtype is torch.float32
    if count == 1:
        for layer, y in zip(layers, ys, strict=True):
            _one_token(layer, x, y)
    elif launch.is_turing(x.device) or (count >= tilings.EXPANDED_FORWARD and not wide):
        x = x.to(dtype).view(count, -1)
        for layer, y in zip(layers, ys, strict=True):
            expansion.product(*layer, x, y.view(count, -1))
    elif not wide and launch.vendor() == "cuda" and launch.nvidia_architecture(x.device) == 90:
        reorders = count > tilings.GATHERED or x.dtype is not dtype or not _in_blocks(x)
        x = _reordered(x, dtype, count) if reorders else x
        for layer, y in zip(layers, ys, strict=True):
            _many_tokens(layer, x, reorders, y, count)
    else:
        x = x.to(dtype)
        for layer, y in zip(layers, ys, strict=True):
            _tiles(layer, x, y, count)


def transposed(layout: Layout, packed: Tensor, y: Tensor, cols: int, result: torch.dtype) -> Tensor:
    count, wide, is_trellis = len(y), y.dtype is torch.float32, layout.table == "trellis"
    # Rotated sums are several times the size of the result, which may be near the end of fp16.
    dtype = torch.float32 if is_trellis and y.dtype is torch.float16 else result
    x = y.new_empty(count, layout.cols, dtype=dtype)

    def run(t: Tiling) -> Sequence[Tensor]:
        launch.launch(
            tiles.transposed_product,
            (-(-layout.blocks // t.blocks) * -(-count // t.tokens),),
            *(y, packed, x, count, layout, precision(y), t.rows, t.blocks, t.tokens),
            num_warps=t.warps,
            num_stages=t.stages,
        )
        return [x]

    if count and (
        launch.is_turing(y.device) or (count >= tilings.EXPANDED_TRANSPOSED and not wide)
    ):
        expansion.transposed_product(layout, packed, y, x)
    elif count:
        key = "transposed", layout, y.dtype
        run(choose(key, y.device, lambda: tilings.transposed(layout, wide), run))
    return rotation.back(layout, packed, x, cols, result) if is_trellis else x


def _one_token(layer: Layer, x: Tensor, y: Tensor) -> None:
    layout, packed, bias = layer

    def run(t: Tiling) -> Sequence[Tensor]:
        grid, arguments = (
            (-(-layout.rows // t.rows),),
            (x, packed, bias, y, layout, t.rows, t.blocks),
        )
        launch.launch(one_token.one_token, grid, *arguments, num_warps=t.warps, early=True)
        return [y]

    run(choose(("one token", layout, x.dtype), x.device, lambda: tilings.one_token(layout), run))


def _few_tokens(
    layers: Sequence[Layer],
    xs: Sequence[Tensor],
    half: torch.dtype,
    ys: Sequence[Tensor],
    count: int,
) -> None:
    layouts, matrices, biases = zip(*layers, strict=True)
    # In these cases ptxas, left alone, spills a few registers to reach a round number of them.
    may_spill = launch.is_turing(ys[0].device) or any(each.table == "trellis" for each in layouts)
    registers: dict[str, Any] = {"maxnreg": 255} if may_spill else {}

    def run(t: Tiling) -> Sequence[Tensor]:
        launch.launch(
            few_tokens.few_tokens,
            (sum(-(-each.rows // t.rows) for each in layouts),),
            *(
                tuple(xs),
                matrices,
                biases,
                tuple(ys),
                count,
                *(*layouts, None, None)[:_MOST_SHARED],
            ),
            *(_HALVES[half], t.rows, t.blocks, t.tokens, t.warps, tilings.AHEAD),
            num_warps=t.warps,
            early=True,
            **registers,
        )
        return ys

    size = 1 if count == 1 else max(8, launch.power_of_two(count))
    wide = any(each.dtype is not half for each in xs)
    key = "few tokens", layouts, torch.float32 if wide else half, size
    run(choose(key, ys[0].device, partial(tilings.few_tokens, layouts, size, wide), run))


def _reordered(x: Tensor, half: torch.dtype, count: int) -> Tensor:
    steps = -(-x.shape[-1] // 128)
    out, grid = x.new_empty(count, steps * 128, dtype=half), (steps * -(-count // 16),)
    launch.launch(many_tokens.reorder, grid, x, out, count, x.shape[-1], 16, early=True)
    return out


def _many_tokens(layer: Layer, x: Tensor, reordered: bool, y: Tensor, count: int) -> None:
    layout, size = layer.layout, min(max(16, launch.power_of_two(count)), 1024)

    def run(t: Tiling) -> Sequence[Tensor]:
        settings = reordered, t.rows, t.tokens, t.splits, t.warps
        _in_splits(many_tokens.many_tokens, layer, x, y, count, t, *settings)
        return [y]

    key = "many tokens", layout, x.dtype, size, reordered
    run(choose(key, x.device, partial(tilings.hopper, layout, size), run))


def _tiles(layer: Layer, x: Tensor, y: Tensor, count: int) -> None:
    def run(t: Tiling) -> Sequence[Tensor]:
        settings = precision(x), t.rows, t.blocks, t.tokens, t.splits
        _in_splits(tiles.product, layer, x, y, count, t, *settings)
        return [y]

    size, wide = min(max(16, launch.power_of_two(count)), 256), x.dtype is torch.float32
    options = tilings.small_batch if count <= tilings.SMALL_BATCH else tilings.large_batch
    key = "product", layer.layout, x.dtype, size
    run(choose(key, x.device, partial(options, layer.layout, size, wide), run))


def _in_splits(
    kernel: object, layer: Layer, x: Tensor, y: Tensor, count: int, t: Tiling, *settings: object
) -> None:
    (layout, packed, bias), whole = layer, t.splits == 1
    out = y if whole else y.new_empty(t.splits, count, layout.rows, dtype=torch.float32)
    launch.launch(
        kernel,
        (-(-layout.rows // t.rows) * -(-count // t.tokens), t.splits),
        *(x, packed, bias if whole else None, out, count, layout, *settings),
        num_warps=t.warps,
        num_stages=t.stages,
        early=True,
    )
    if not whole:
        grid, sizes = (-(-layout.rows // 512), count), (layout.rows, t.splits, 512)
        launch.launch(tiles.add_splits, grid, out, bias, y, count, *sizes, early=True)


def precision(operand: Tensor) -> str:
    """NVIDIA's matrix cores have no fp32, but three products in tf32 are as good."""
    return "tf32x3" if operand.dtype is torch.float32 and launch.vendor() == "cuda" else "ieee"
