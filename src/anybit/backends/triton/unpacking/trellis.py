"""Turns a block of a trellis's bit planes into bytes. L is a `Layout`.

Bit t of each plane is column t, so the convolutional code is a few shifts and XORs for all 32.
Levels come in pairs of opposite sign, which halves the table, and are odd, so it holds
`magnitude // 2`. Its words are constants of the kernel.
"""

import triton
import triton.language as tl

from anybit.backends.triton.unpacking.permute import choose, look_up


@triton.constexpr_function
def _magnitudes(layout, word):
    return int.from_bytes(bytes(layout.magnitudes[4 * word : 4 * word + 4]), "little")


@triton.constexpr_function
def _by_bit(bit, word, clear, set):
    """Of a table of eight bytes, in which only that bit of the index matters."""
    return sum((set if (4 * word + n) >> bit & 1 else clear) << 8 * n for n in range(4))


@triton.jit
def _lagged(path, before, LAG: tl.constexpr):
    return path << LAG | before >> 32 - LAG


@triton.jit
def _interleave(low, high, BITS: tl.constexpr, EVEN: tl.constexpr):
    """Fields of BITS bits to fields of twice as many: the even ones, and the odd ones."""
    return low & EVEN | high << BITS & EVEN << BITS, low >> BITS & EVEN | high & EVEN << BITS


@triton.jit
def _sixteen(indices, FIRST: tl.constexpr, L: tl.constexpr):
    table = ()  # type: tuple[tl.tensor, ...]
    for word in tl.static_range(4 * FIRST, 4 * FIRST + 4):
        table += (tl.full(indices.shape, _magnitudes(L, word), tl.uint32),)
    return look_up(table, indices, min(L.bits, 4), L)


@triton.jit
def _signs(positive, WORD: tl.constexpr, MINUS: tl.constexpr, PLUS: tl.constexpr, L: tl.constexpr):
    """Three words share their indices, and differ in their tables."""
    BIT: tl.constexpr = min(WORD, 2)
    table = ()  # type: tuple[tl.tensor, ...]
    for word in tl.static_range(2):
        table += (tl.full(positive.shape, _by_bit(BIT, word, MINUS, PLUS), tl.uint32),)
    return look_up(table, positive >> WORD - BIT & 0x77777777, 3, L)


@triton.jit
def level_bytes(planes, before, MINUS: tl.constexpr, PLUS: tl.constexpr, L: tl.constexpr):
    """For each of four words of eight columns: `magnitude // 2`, and MINUS or PLUS for the sign.
    Each is two words of bytes, as from `look_up`. Place n of word w has column 4 * n + w.

    `before` is the path of the block before.
    """
    path, positive = planes[0], planes[L.bits - 1]
    negative, zeros = positive ^ 0xFFFFFFFF, tl.zeros_like(path)
    z0 = _lagged(path, before, 2) ^ _lagged(path, before, 4) ^ negative
    z1 = path ^ _lagged(path, before, 1) ^ _lagged(path, before, 6) ^ negative
    third, fourth = planes[1] if L.bits > 2 else zeros, planes[2] if L.bits > 3 else zeros
    low, high = _interleave(z0, z1, 1, 0x55555555), _interleave(third, fourth, 1, 0x55555555)
    result = ()  # type: tuple[tl.tensor, ...]
    for word in tl.static_range(4):
        indices = _interleave(low[word % 2], high[word % 2], 2, 0x33333333)[word // 2]
        found = _sixteen(indices, 0, L)
        if L.bits > 4:
            found = choose(found, _sixteen(indices, 1, L), planes[3] >> word, L)
        if L.bits > 5:
            upper = choose(_sixteen(indices, 2, L), _sixteen(indices, 3, L), planes[3] >> word, L)
            found = choose(found, upper, planes[4] >> word, L)
        result += ((found, _signs(positive, word, MINUS, PLUS, L)),)
    return result
