"""The fused AdamW step. backends/torch/adamw.py has the contract."""

import triton
import triton.language as tl
from torch import Tensor

from anybit.backends.torch.adamw import BLOCK, Factors, Moments
from anybit.backends.triton import launch

_BLOCKS_IN_PROGRAM = 4


@triton.jit
def _codes(sizes, scale, dither, most: tl.constexpr):
    code = tl.sqrt(sizes / tl.maximum(scale, 1e-30)[:, None]) * most + dither
    return tl.where(code < most, code, most).to(tl.int32)


@triton.jit
def step_blocks(
    weights, gradients, mean_codes, root_codes, scales, count,
    beta1, gain1, beta2, gain2, decay, rate, epsilon, phase,
    BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    places = tl.arange(0, WIDTH)[None, :]
    at, has_block = blocks[:, None] * WIDTH + places, blocks * WIDTH < count
    inside = at < count
    g = tl.load(gradients + at, inside, 0.0).to(tl.float32)
    m = tl.load(mean_codes + at, inside, 0).to(tl.float32) / 127
    r = tl.load(root_codes + at, inside, 0).to(tl.float32) / 255
    root = r * r * tl.load(scales + 2 * blocks + 1, has_block, 0.0)[:, None]
    mean = m * tl.abs(m) * tl.load(scales + 2 * blocks, has_block, 0.0)[:, None]
    mean, root = beta1 * mean + gain1 * g, tl.sqrt(beta2 * root * root + gain2 * g * g)
    moved = tl.load(weights + at, inside).to(tl.float32) * decay - rate * (mean / (root + epsilon))
    tl.store(weights + at, moved.to(weights.dtype.element_ty), inside)

    mean_scale, root_scale = tl.max(tl.abs(mean), 1), tl.max(root, 1)
    tl.store(scales + 2 * blocks, mean_scale, has_block)
    tl.store(scales + 2 * blocks + 1, root_scale, has_block)
    turns = places.to(tl.float32) * 0.618034 + phase
    dither = turns - tl.floor(turns)
    size = _codes(tl.abs(mean), mean_scale, dither, 127)
    tl.store(mean_codes + at, tl.where(mean < 0, -size, size).to(tl.int8), inside)
    tl.store(root_codes + at, tl.maximum(_codes(root, root_scale, dither, 255), 1), inside)


def adamw_step(weights: Tensor, gradients: Tensor, moments: Moments, factors: Factors) -> None:
    """The weights and gradients may also be in half precision."""
    grid = (-(-len(weights) // (BLOCK * _BLOCKS_IN_PROGRAM)),)
    arguments = weights, gradients, *moments, len(weights), *factors
    launch.launch(step_blocks, grid, *arguments, _BLOCKS_IN_PROGRAM, BLOCK)
