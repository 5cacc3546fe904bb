"""The engine's small operations. Torch has them too, but its kernels do not overlap with ours."""

import triton
import triton.language as tl
from torch import Tensor

from anybit.backends.triton import overlap
from anybit.backends.triton.launch import launch, power_of_two

LONGEST_NORM = 16384  # a run is held in registers
LONGEST_TOP_K = 2048
_COLS = 1024  # for each program of the elementwise kernel
_TOKENS = 8  # for each program of the rotary embedding


@triton.jit
def _normalize(
    x, weight, bias, y, stride, epsilon, RUNS: tl.constexpr, SIZE: tl.constexpr, C: tl.constexpr
):
    overlap.wait()
    index, cols = tl.program_id(0).to(tl.int64), tl.arange(0, C)
    values = tl.load(x + index // RUNS * stride + index % RUNS * SIZE + cols, cols < SIZE, 0.0)
    gains = tl.load(weight + cols, cols < SIZE)
    if bias is not None:
        values = tl.where(cols < SIZE, values - tl.sum(values) / SIZE, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / SIZE + epsilon) * gains
    if bias is not None:
        values += tl.load(bias + cols, cols < SIZE)
    tl.store(y + index * SIZE + cols, values, cols < SIZE)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    y, size, padded = x.new_empty(x.shape), len(weight), power_of_two(len(weight))
    runs, warps = x.shape[1] // size, min(max(padded // 512, 1), 16)
    arguments = x, weight, bias, y, x.stride(0), float(epsilon), runs, size, padded
    launch(_normalize, (len(x) * runs,), *arguments, num_warps=warps, early=True)
    return y


@triton.jit
def activated(x, KIND: tl.constexpr):
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(KIND == "relu")
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def _combine(a, b, y, a_stride, b_stride, KIND: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr):
    overlap.wait()
    token, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * C + tl.arange(0, C)
    values = tl.load(a + token * a_stride + cols, cols < WIDTH, 0.0)
    other = 1.0 if b is None else tl.load(b + token * b_stride + cols, cols < WIDTH, 0.0)
    values = values + other if KIND == "add" else activated(values, KIND) * other
    tl.store(y + token * WIDTH + cols, values, cols < WIDTH)


def combine(kind: str, a: Tensor, b: Tensor | None) -> Tensor:
    """a + b if `kind` is "add", and else that activation of a, times b."""
    (count, width), y = a.shape, a.new_empty(a.shape)
    arguments = a, b, y, a.stride(0), 0 if b is None else b.stride(0), kind, width, _COLS
    launch(_combine, (count, -(-width // _COLS)), *arguments, early=True)
    return y


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x,
    angles,
    y,
    count,
    stride,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    FIRST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    T: tl.constexpr,
):
    overlap.wait()
    # Tokens past the end repeat the last one's work, which needs no mask.
    tokens = tl.minimum(tl.program_id(0) * T + tl.arange(0, T)[:, None], count - 1).to(tl.int64)
    cols = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    place = cols % HEAD_DIM - FIRST
    turns = (place >= 0) & (place < 2 * HALF) & (cols < WIDTH)
    if INTERLEAVED:
        lower, pair, apart = place % 2 == 0, place // 2, 1
    else:
        lower, pair, apart = place < HALF, place % HALF, HALF
    own = tl.load(x + tokens * stride + cols, cols < WIDTH)
    other = tl.load(x + tokens * stride + cols + tl.where(lower, apart, -apart), turns, 0.0)
    cosines = angles + tokens * 2 * HALF + pair
    cos, sin = tl.load(cosines, turns, 1.0), tl.load(cosines + HALF, turns, 0.0)
    turned = own * cos + tl.where(lower, -other, other) * sin
    tl.store(y + tokens * WIDTH + cols, turned, cols < WIDTH)


def rope(
    x: Tensor, angles: Tensor, head_dim: int, first: int = 0, interleaved: bool = False
) -> Tensor:
    (count, width), y = x.shape, x.new_empty(x.shape)
    arguments = x, angles.contiguous(), y, count, x.stride(0), head_dim, angles.shape[1] // 2
    grid = -(-count // _TOKENS), -(-width // 128)
    launch(_rotate, grid, *arguments, first, interleaved, width, _TOKENS, early=True)
    return y


@triton.jit
def _choose(
    keys,
    scores,
    choices,
    picked,
    keys_stride,
    scores_stride,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    C: tl.constexpr,
):
    overlap.wait()
    token, run, cols = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, C)
    left = cols < GROUP
    own = tl.load(keys + token * keys_stride + run * GROUP + cols, left, 0.0)
    own = tl.where(own == own, own, -float("inf"))
    ranks = tl.full((C,), K, tl.int32)
    for rank in range(K):
        best = tl.max(tl.where(left, own, -float("inf")))
        place = tl.min(tl.where(left & (own == best), cols, C))
        ranks, left = tl.where(cols == place, rank, ranks), left & (cols != place)
    at = (token * tl.num_programs(1) + run) * K + ranks
    found = tl.load(scores + token * scores_stride + run * GROUP + cols, ranks < K)
    tl.store(choices + at, cols.to(tl.float32), ranks < K)
    tl.store(picked + at, found, ranks < K)


def top_k(keys: Tensor, scores: Tensor, k: int, group: int) -> list[Tensor]:
    count, runs, padded = len(keys), keys.shape[1] // group, power_of_two(group)
    outputs = [keys.new_empty(count, runs * k) for _ in range(2)]
    arguments = keys, scores, *outputs, keys.stride(0), scores.stride(0), k, group, padded
    launch(_choose, (count, runs), *arguments, num_warps=max(padded // 512, 1), early=True)
    return outputs
