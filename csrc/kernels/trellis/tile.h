// Decodes a trellis matrix's blocks into registers. docs/format.md defines the code.
//
// A row is cut into 32 segments, and block t has column t of each. So a column's predecessors lie
// at the same place in the blocks before it, and three XORs give z1 and z0 for the whole block.
// The activations are put in that order as they are rounded.
//
// A block is `bits` lines, each with a 32-bit word for each of the tile's rows. Line 0 has the
// path, with segment p in bit p. Step s takes bit s of each byte, and so the four segments
// s, 8 + s, 16 + s and 24 + s.
//
// The next three lines, at most, are merged with z1 and z0 into four words of nibbles: word j has
// segment 4q + j in nibble q. They are stored already XORed with whatever the merge would spoil,
// and each word has a table of its own, so that no bit needs moving to a fixed place:
// - Up to 3 bits, a nibble has z1 and z0 in one half and the free bits in the other.
// - From 4 bits, the table's symmetry stands in for z0: levels[i] is -levels[~i]. A nibble has the
//   low four bits of (z0 ? ~i : i) / 2, rotated left by j. Lines 4 and 5 have its other bits.
//
// Levels are odd, and a byte holds (level - 1) / 2 plus the bias. To negate one is to invert it.
#pragma once

#include "../tile.h"

namespace anybit {
namespace {

constexpr int kPathMemory = 6;

constexpr int segment_of(int step, int byte) { return 8 * byte + step; }

template <int Bits>
constexpr bool kHasWideLevels = Bits > 4;

template <class Body>
ANYBIT_INLINE void specialize_trellis_bits(const Matrix& m, Body&& body) {
    specialize<2, 3, 4, 5, 6>(m.bits, body);
}

// A tile's first blocks continue its last ones, of the segment before. This holds the path of
// both, so that every block's predecessors lie at the same distances from it.
template <class I>
class PathStart {
  public:
    ANYBIT_NOINLINE void fill(const Matrix& m, const uint8_t* tile) {
        const int64_t stride = m.block_bytes;
        const uint8_t* codes = tile + m.codes_at;
        uint8_t* first = lines_ + kPathMemory * stride;
        for (int lanes = 0; lanes < kLineBytes; lanes += sizeof(typename I::V))
            for (int64_t t = 0; t < kPathMemory; ++t) {
                if (t < m.blocks)
                    I::store(first + t * stride + lanes, I::load(codes + t * stride + lanes));
                const int64_t last = m.blocks - 1 - t;
                const auto path = I::load((last < 0 ? first : codes) + last * stride + lanes);
                I::store(first - (t + 1) * stride + lanes, I::template shift_left<1>(path));
            }
    }

    // Where to read the path of a block that lies at `codes`.
    template <int Bits>
    ANYBIT_INLINE const uint8_t* path_of(int64_t block, const uint8_t* codes) const {
        return block < kPathMemory ? lines_ + (kPathMemory + block) * Bits * kLineBytes : codes;
    }

  private:
    alignas(64) uint8_t lines_[2 * kPathMemory * 6 * kLineBytes];
};

// Asks for what the PathStart of a tile will read out of turn.
ANYBIT_INLINE void prefetch_path_end(const Matrix& m, int64_t tile) {
    const uintptr_t end = uintptr_t(m.data) + m.tiles_at + (tile + 1) * m.tile_bytes;
    for (int t = 1; t <= kPathMemory; ++t) prefetch(end - t * m.block_bytes);
}

// Interleaves two planes of bits: the even segments' in one word, and the odd segments' in another.
template <class I>
ANYBIT_INLINE void pair_planes(typename I::V low, typename I::V high, typename I::V* pairs) {
    const auto swap =
        I::bit_and(I::bit_xor(I::template shift_right<1>(low), high), I::splat8(0x55));
    pairs[0] = I::bit_xor(low, I::template shift_left<1>(swap));
    pairs[1] = I::bit_xor(high, swap);
}

// What the path alone decides. `base` is what the stored lines are XORed with.
template <class I>
struct PathOutputs {
    typename I::V z0, base[2];
};

// The path of the block before lies `stride` bytes earlier.
template <class I, int Bits>
ANYBIT_INLINE PathOutputs<I> follow_path(const uint8_t* path, int stride) {
    const auto u = [&](int lag) ANYBIT_LAMBDA { return I::load(path - lag * stride); };
    const auto z1 = I::bit_xor(I::bit_xor(u(0), u(1)), u(6)), z0 = I::bit_xor(u(2), u(4));
    PathOutputs<I> outputs{z0, {I::bit_xor(z1, z0), I::bit_xor(z1, z0)}};
    if constexpr (Bits < 4) pair_planes<I>(z0, z1, outputs.base);
    return outputs;
}

template <class I, int Bits, int Word>
ANYBIT_INLINE typename I::V read_nibbles(const uint8_t* codes, const PathOutputs<I>& outputs) {
    const auto line = [&](int index) ANYBIT_LAMBDA { return I::load(codes + index * kLineBytes); };
    const auto merge = [&](typename I::V free, int mask) ANYBIT_LAMBDA {
        return I::bit_xor(outputs.base[Word % 2], I::bit_and(free, I::splat8(mask)));
    };
    if constexpr (Bits < 4) {
        const auto free = line(Bits == 2 ? 1 : 1 + Word % 2), first = merge(free, 0xcc);
        return Word < 2 ? first : I::bit_xor(first, free);
    } else if constexpr (Word < 3)
        return merge(line(1 + Word), 0xff ^ 0x11 << Word);
    else
        return merge(I::bit_xor(I::bit_xor(line(1), line(2)), line(3)), 0x77);
}

template <class I, int Bits, int Step>
ANYBIT_INLINE typename I::V negate_by_z0(typename I::V values, const PathOutputs<I>& outputs) {
    return I::template invert_unless<Step, kHasWideLevels<Bits> ? 255 : 127>(outputs.z0, values);
}

// A step's biased bytes, from the low nibbles. Each 16 entries take a shuffle.
template <class I, int Bits, int Step>
ANYBIT_INLINE typename I::V shuffle_levels(const uint8_t* codes, const TrellisTables& tables,
                                           const PathOutputs<I>& outputs, typename I::V nibbles) {
    const auto indices = I::bit_and(nibbles, I::splat8(15));
    const auto look_up = [&](int quarter) ANYBIT_LAMBDA {
        return I::lookup(I::load_lane(tables.by_quarter[Step % 4][quarter]), indices);
    };
    const auto select = [&](int line, auto clear, auto set) ANYBIT_LAMBDA {
        return I::template select<Step>(I::load(codes + line * kLineBytes), clear, set);
    };
    auto values = look_up(0);
    if constexpr (Bits >= 5) values = select(4, values, look_up(1));
    if constexpr (Bits == 6) values = select(5, values, select(4, look_up(2), look_up(3)));
    if constexpr (Bits >= 4) values = negate_by_z0<I, Bits, Step>(values, outputs);
    return values;
}

// The same where one permutation takes 64 entries, and ignores an index's top two bits.
template <class I, int Bits, int Step>
ANYBIT_INLINE typename I::V permute_levels(const uint8_t* codes, const TrellisTables& tables,
                                           const PathOutputs<I>& outputs, typename I::V indices) {
    if constexpr (Bits >= 4) {
        typename I::V pairs[] = {outputs.z0, outputs.z0};
        if constexpr (Bits > 4)
            pair_planes<I>(I::load(codes + 4 * kLineBytes),
                           Bits == 6 ? I::load(codes + 5 * kLineBytes) : outputs.z0, pairs);
        auto upper = pairs[Step % 2];
        if constexpr (Step < 4) upper = I::template shift_left<4 - Step / 2 * 2>(upper);
        if constexpr (Step >= 6) upper = I::template shift_right<2>(upper);
        indices = I::join_nibbles(indices, upper);
    }
    const auto values = I::permute(I::load(tables.whole[Step % 4]), indices);
    if constexpr (Bits == 6) return negate_by_z0<I, Bits, Step>(values, outputs);
    return values;
}

// Calls use(step, part, biased bytes) for a block's first Parts parts. They take turns, so that
// they share what is loaded for a step.
template <class I, int Bits, int Parts, class Use>
ANYBIT_INLINE void for_each_step(const uint8_t* codes, const uint8_t* path,
                                 const TrellisTables& tables, Use&& use) {
    constexpr int kLanes = sizeof(typename I::V);
    PathOutputs<I> outputs[Parts];
    unroll<Parts>([&](int part) ANYBIT_LAMBDA {
        outputs[part] = follow_path<I, Bits>(path + part * kLanes, Bits * kLineBytes);
    });
    unroll<4>([&](auto word) ANYBIT_LAMBDA {
        constexpr int kWord = Bits < 4 ? word % 2 * 2 + word / 2 : word;  // in pairs of one line
        // Reading a line again costs less than the spill that would keep it.
        if constexpr (Bits >= 4 && I::kRows < kTileRows) leave_in_memory();
        typename I::V nibbles[2][Parts];
        unroll<2 * Parts>([&](auto turn) ANYBIT_LAMBDA {
            constexpr int kHalf = turn / Parts, kPart = turn % Parts, kStep = kWord + 4 * kHalf;
            const uint8_t* lanes = codes + kPart * kLanes;
            auto& own = nibbles[kHalf][kPart];
            if constexpr (!kHalf) {
                own = read_nibbles<I, Bits, kWord>(lanes, outputs[kPart]);
                const auto high = I::template shift_right<4>(own);
                // Taken first, it spares a copy of `own`.
                nibbles[1][kPart] = I::kPermutesBytes ? pinned(high) : high;
            }
            if constexpr (I::kPermutesBytes)
                use(Constant<kStep>{}, kPart,
                    permute_levels<I, Bits, kStep>(lanes, tables, outputs[kPart], own));
            else
                use(Constant<kStep>{}, kPart,
                    shuffle_levels<I, Bits, kStep>(lanes, tables, outputs[kPart], own));
        });
    });
}

ANYBIT_INLINE const TrellisTables& trellis_tables_of(const Matrix& m) {
    return *reinterpret_cast<const TrellisTables*>(m.data);
}

// Writes a run of blocks' steps, [part][step] for each, `stride` vectors apart.
template <class I>
ANYBIT_NOINLINE void read_trellis_blocks(const Matrix& m, const uint8_t* tile, int64_t first,
                                         int64_t count, typename I::V* out, int64_t stride) {
    PathStart<I> start;
    if (first < kPathMemory) start.fill(m, tile);
    const TrellisTables& tables = trellis_tables_of(m);
    const uint8_t* codes = tile + m.codes_at + first * m.block_bytes;
    specialize_trellis_bits(m, [&](auto bits) ANYBIT_LAMBDA {
        constexpr int kBits = bits;
        for (int64_t block = first; block < first + count; ++block) {
            const uint8_t* path = start.template path_of<kBits>(block, codes);
            for (int part = 0; part < kParts<I>; ++part) {
                const int lanes = part * int(sizeof(typename I::V));
                for_each_step<I, kBits, 1>(codes + lanes, path + lanes, tables,
                                           [&](int step, int, auto values) ANYBIT_LAMBDA {
                                               out[part * kSteps + step] = values;
                                           });
            }
            codes += kBits * kLineBytes, out += stride;
        }
    });
}

}  // namespace
}  // namespace anybit
