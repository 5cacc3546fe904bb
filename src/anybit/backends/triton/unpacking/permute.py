"""Byte shuffles: one instruction on NVIDIA and AMD, and the same in shifts anywhere else."""

import triton
import triton.language as tl
from triton.language import core


@core.extern
def _intrinsic(name, a, b, c, _semantic=None):
    # Not inline assembly, which AMD's compiler does not guard against hazards near matrix products.
    kinds = {(core.uint32,) * 3: (getattr(name, "value", name), core.uint32)}
    return core.extern_elementwise("", "", [a, b, c], kinds, True, _semantic=_semantic)


@triton.jit
def _byte_of(low, high, index):
    return (tl.where((index & 4) != 0, high, low) >> (index & 3) * 8) & 0xFF


@triton.jit
def prmt(low, high, selectors, NATIVE: tl.constexpr):
    """NVIDIA's. Nibble i of `selectors` chooses byte i among the eight of `low` and `high`. If the
    nibble's top bit is set, the result is eight copies of that byte's top bit."""
    if NATIVE:
        result = _intrinsic("llvm.nvvm.prmt", low, high, selectors)
    else:
        result = selectors & 0
        for i in tl.static_range(4):
            byte = _byte_of(low, high, selectors >> 4 * i)
            result |= tl.where((selectors & (8 << 4 * i)) != 0, (byte >> 7) * 255, byte) << 8 * i
    return result


@triton.jit
def perm(low, high, selectors, NATIVE: tl.constexpr):
    """AMD's. Byte i of `selectors`, from 0 to 7, chooses byte i among those of `low` and `high`."""
    if NATIVE:
        result = _intrinsic("llvm.amdgcn.perm", high, low, selectors)
    else:
        result = selectors & 0
        for i in tl.static_range(4):
            result |= _byte_of(low, high, selectors >> 8 * i) << 8 * i
    return result
