"""An AdamW step with moments in bytes, in plain torch. The fused kernels compute the same.

Each block of 256 weights has two scales: its largest first moment, and its largest root of a second
moment. A byte holds the square root of a value's share of that scale, so that small values stay
apart. A second moment moves by far less than one code in a step, and would stall if it were rounded
to nearest, so rounding is dithered. It never rounds to zero, which would unleash a huge step.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 256


class Moments(NamedTuple):
    means: Tensor  # [weights] int8
    roots: Tensor  # [weights] uint8
    scales: Tensor  # [blocks, 2] fp32


class Factors(NamedTuple):
    """Of one step, with Adam's bias corrections folded into `rate` and `epsilon`."""

    beta1: float
    gain1: float  # the gradient's share of the first moment
    beta2: float
    gain2: float
    decay: float
    rate: float
    epsilon: float
    phase: float  # of the dither, in 0..1


def adamw_step(weights: Tensor, gradients: Tensor, moments: Moments, f: Factors) -> None:
    """weights and gradients: flat fp32. Updates the weights and the moments in place."""
    count, scales = len(weights), moments.scales

    def blocks(values: Tensor) -> Tensor:
        return pad(values.float(), (0, -count % BLOCK)).view(-1, BLOCK)

    g, m, r = blocks(gradients), blocks(moments.means) / 127, blocks(moments.roots) / 255
    means = f.beta1 * m * m.abs() * scales[:, :1] + f.gain1 * g
    roots = (f.beta2 * (r * r * scales[:, 1:]).square() + f.gain2 * g * g).sqrt()
    weights.mul_(f.decay).sub_((means / (roots + f.epsilon)).flatten()[:count], alpha=f.rate)
    scales.copy_(torch.stack([means.abs().amax(1), roots.amax(1)], 1))
    dither = (torch.arange(BLOCK, device=weights.device).float() * 0.618034 + f.phase).frac()

    def codes(sizes: Tensor, scale: Tensor, most: int) -> Tensor:
        exact = (sizes / scale.clamp(min=1e-30)).sqrt() * most
        return (exact + dither).nan_to_num(most).floor().clamp(max=most)

    moments.means.copy_(codes(means.abs(), scales[:, :1], 127).copysign(means).flatten()[:count])
    moments.roots.copy_(codes(roots, scales[:, 1:], 255).clamp(min=1).flatten()[:count])
