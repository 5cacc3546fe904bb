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


@triton.jit
def look_up(table, codes, BITS: tl.constexpr, L: tl.constexpr):
    """The bytes that a word's eight nibbles name, in two words: with `prmt` the first four and the
    last four, and with `perm` the even and the odd. Sixteen entries must all be below 128."""
    if L.permute == "prmt":
        a = prmt(table[0], table[1], codes, L.native)
        b = prmt(table[0], table[1], codes >> 16, L.native)
        if BITS == 4:
            # A code past 7 copied its byte's top bit, which is 0. So the halves need no select.
            flipped = codes ^ 0x88888888
            a += prmt(table[2], table[3], flipped, L.native)
            b += prmt(table[2], table[3], flipped >> 16, L.native)
    else:
        even, odd = codes & 0x07070707, (codes >> 4) & 0x07070707
        a, b = perm(table[0], table[1], even, L.native), perm(table[0], table[1], odd, L.native)
        if BITS == 4:
            c, d = perm(table[2], table[3], even, L.native), perm(table[2], table[3], odd, L.native)
            a, b = choose((a, b), (c, d), codes >> 3, L)
    return a, b


@triton.jit
def choose(lower, upper, bits, L: tl.constexpr):
    """Between two results of `look_up`, by the lowest bit of each nibble."""
    if L.permute == "prmt":
        which = (bits << 2) & 0x44444444 | 0x32103210
        a = prmt(lower[0], upper[0], which, L.native)
        b = prmt(lower[1], upper[1], which >> 16, L.native)
    else:
        a = perm(lower[0], upper[0], (bits << 2) & 0x04040404 | 0x03020100, L.native)
        b = perm(lower[1], upper[1], (bits >> 2) & 0x04040404 | 0x03020100, L.native)
    return a, b
