"""Lets a kernel start while the one before it ends, on NVIDIA's GPUs from sm_90.

A decoding step is hundreds of kernels of a few microseconds, and the gaps between them would take
as long. A kernel that is launched with `early=True` must call `wait` before it touches memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from anybit.backends.triton.launch import INTERPRETED

_COMPILED = tl.constexpr(not INTERPRETED)


@triton.jit
def wait():
    """For the kernel before. The next may be started meanwhile, and waits in turn."""
    if _COMPILED and cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(addresses, wanted, BYTES: tl.constexpr):
    """Into L2, which is safe before `wait`, since a later write goes through the same cache."""
    if _COMPILED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; }",
            "=r,l,r,r",
            [addresses.to(tl.int64) & -16, wanted.to(tl.int32), (BYTES + 15) // 16 * 16],
            *(tl.int32, False, 1),
        )
