"""Byte shuffles: one instruction on NVIDIA and AMD, and the same in shifts anywhere else."""

import triton
import triton.language as tl
from triton.language import core


@triton.jit
def _byte_of(low, high, index):
    return (tl.where((index & 4) != 0, high, low) >> (index & 3) * 8) & 0xFF


@triton.jit
def prmt(low, high, selectors, NATIVE: tl.constexpr):
    """NVIDIA's. Nibble i of `selectors` chooses byte i among the eight of `low` and `high`. If the
    nibble's top bit is set, the result is eight copies of that byte's top bit."""
    if NATIVE:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1
        )
    else:
        result = selectors & 0
        for i in tl.static_range(4):
            byte = _byte_of(low, high, selectors >> 4 * i)
            result |= tl.where((selectors & (8 << 4 * i)) != 0, (byte >> 7) * 255, byte) << 8 * i
    return result


@core.extern
def _amd_perm(high, low, selectors, _semantic=None):
    # An intrinsic, since the compiler does not guard inline assembly against hazards near MFMAs.
    kinds = {(core.uint32,) * 3: ("llvm.amdgcn.perm", core.uint32)}
    return core.extern_elementwise("", "", [high, low, selectors], kinds, True, _semantic=_semantic)


@triton.jit
def perm(low, high, selectors, NATIVE: tl.constexpr):
    """AMD's. Byte i of `selectors`, from 0 to 7, chooses byte i among those of `low` and `high`."""
    if NATIVE:
        result = _amd_perm(high, low, selectors)
    else:
        result = selectors & 0
        for i in tl.static_range(4):
            result |= _byte_of(low, high, selectors >> 8 * i) << 8 * i
    return result
