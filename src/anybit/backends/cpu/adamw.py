"""The fused AdamW step. backends/torch/adamw.py has the contract."""

import torch
from torch import Tensor

from anybit.backends.cpu import _native
from anybit.backends.cpu.isa import instruction_set
from anybit.backends.cpu.kernels import _address
from anybit.backends.cpu.threads import thread_count
from anybit.backends.torch.adamw import BLOCK, Factors, Moments


def adamw_step(weights: Tensor, gradients: Tensor, moments: Moments, factors: Factors) -> None:
    count = len(weights)
    addresses = [
        _address(weights, torch.float32, count),
        _address(gradients, torch.float32, count),
        _address(moments.means, torch.int8, count),
        _address(moments.roots, torch.uint8, count),
        _address(moments.scales, torch.float32, 2 * -(-count // BLOCK)),
    ]
    _native.adamw_step(instruction_set(), addresses, count, list(factors), thread_count())
