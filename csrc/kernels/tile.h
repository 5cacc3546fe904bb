// Reads a tile's codes, tables and scales into registers. `I` is a traits struct from isa/, and a
// "part" is the I::kRows rows of a tile that one register covers.
#pragma once

#include "api.h"
#include "unroll.h"

namespace anybit {
namespace {

template <class I>
constexpr int kParts = kTileRows / I::kRows;

// A block is multiplied in steps of four columns.
constexpr int kSteps = kBlockCols / 4;

template <class Body>
ANYBIT_INLINE void specialize_bits(const Matrix& m, Body&& body) {
    specialize<2, 3, 4, 5, 6, 8>(m.bits, body);
}

ANYBIT_INLINE bool is_trellis(const Matrix& m) { return m.table_type == TableType::kTrellis; }

ANYBIT_INLINE const Header& header_of(const Matrix& m) {
    return *reinterpret_cast<const Header*>(m.data);
}

ANYBIT_INLINE const uint8_t* tile_of(const Matrix& m, int64_t tile) {
    return m.data + m.tiles_at + tile * m.tile_bytes;
}

// A table for each row, in the lane that holds its codes.
ANYBIT_INLINE const uint8_t* tables_of(const Matrix& m, const uint8_t* tile) {
    return m.table_type == TableType::kPerRow ? tile : header_of(m).tables;
}

// Vector `Index` of a plane, moved up to bit `Position`.
template <class I, int Width, int Index, int Position>
ANYBIT_INLINE typename I::V read_plane(const uint8_t* plane) {
    constexpr int kShift = Index * Width % 8 - Position;
    auto v = I::load(plane + Index * Width / 8 * kLineBytes);
    if constexpr (kShift > 0) v = I::template shift_right<kShift>(v);
    if constexpr (kShift < 0) v = I::template shift_left<-kShift>(v);
    if constexpr (Width < 8) v = I::bit_and(v, I::splat8(((1 << Width) - 1) << Position));
    return v;
}

// What vector `Index` of a block looks up, or for wide codes its values.
template <class I, int Bits, int Index>
ANYBIT_INLINE typename I::V read_indices(const uint8_t* codes) {
    if constexpr (Bits == 2) {
        constexpr uint32_t kRow = Index % 2 ? 0x01010101 : 0x04040404;
        static constexpr uint32_t kRows[] = {0, kRow, 2 * kRow, 3 * kRow};
        return I::bit_or(read_plane<I, 2, Index, Index % 2 * 2>(codes), I::load_lane(kRows));
    } else if constexpr (Bits == 3) {
        auto nibbles = I::load(codes + Index / 2 % 3 * kLineBytes);
        if constexpr (Index >= 6) {
            nibbles = I::splat8(0);
            unroll<3>([&](auto bit) ANYBIT_LAMBDA {
                const auto moved =
                    I::template shift_right<3 - bit>(I::load(codes + bit * kLineBytes));
                nibbles = I::bit_or(nibbles, I::bit_and(moved, I::splat8(0x11 << bit)));
            });
        }
        if constexpr (Index % 2) nibbles = I::template shift_right<4>(nibbles);
        return I::bit_and(nibbles, I::splat8(7));
    } else {
        constexpr int kLow = Bits == 8 ? 8 : 4;
        const auto low = read_plane<I, kLow, Index, 0>(codes);
        if constexpr (Bits > kLow)
            return I::bit_or(low, read_plane<I, Bits - 4, Index, 4>(codes + 4 * kLineBytes));
        return low;
    }
}

// Vector `Index` of a block, as biased values. `codes` and `tables` point at the part's lanes.
template <class I, int Bits, int Index>
ANYBIT_INLINE typename I::V read_values(const uint8_t* codes, const uint8_t* tables) {
    auto v = read_indices<I, Bits, Index>(codes);
    constexpr int kLine = Bits == 2 ? Index % 2 : Index / 2;
    if constexpr (Bits <= 4) v = I::lookup(I::load(tables + kLine * kLineBytes), v);
    return v;
}

// Afterwards, each 32-bit element of steps[s] holds columns 4s..4s+3 of one row.
template <class I, int Bits>
ANYBIT_INLINE void read_steps(const uint8_t* block, const uint8_t* tables, int part,
                              typename I::V* steps) {
    const int lanes = part * int(sizeof(typename I::V));
    tables += lanes;
    if constexpr (Bits == 2)
        return unroll<kSteps>([&](auto step) ANYBIT_LAMBDA {
            constexpr int kStep = step;
            steps[kStep] = read_values<I, Bits, kStep>(block + lanes, tables);
        });
    unroll<2>([&](auto half) ANYBIT_LAMBDA {
        constexpr int kHalf = half;
        const auto a = read_values<I, Bits, kHalf>(block + lanes, tables);
        const auto b = read_values<I, Bits, kHalf + 2>(block + lanes, tables);
        const auto ab_low = I::zip32_low(a, b), ab_high = I::zip32_high(a, b);
        const auto c = read_values<I, Bits, kHalf + 4>(block + lanes, tables);
        const auto d = read_values<I, Bits, kHalf + 6>(block + lanes, tables);
        const auto cd_low = I::zip32_low(c, d), cd_high = I::zip32_high(c, d);
        steps[4 * half] = I::zip64_low(ab_low, cd_low);
        steps[4 * half + 1] = I::zip64_high(ab_low, cd_low);
        steps[4 * half + 2] = I::zip64_low(ab_high, cd_high);
        steps[4 * half + 3] = I::zip64_high(ab_high, cd_high);
    });
}

template <class I>
ANYBIT_INLINE typename I::F read_scales(const Matrix& m, const uint8_t* tile, int64_t block,
                                        int part) {
    const uint8_t* scales = tile + m.scales_at + (block >> m.group_shift) * m.scale_stride;
    if (m.scale_type == ScaleType::kInt8)
        return I::to_float(I::load_int8(scales + part * I::kRows));
    if (m.scale_type == ScaleType::kFloat16) return I::load_float16(scales + 2 * part * I::kRows);
    // An exponent byte; the mask drops the sign that widening spread.
    const auto exponents = I::bit_and(I::load_int8(scales + part * I::kRows), I::splat32(0xff));
    return I::as_float(I::template shift_left<23>(exponents));
}

template <class I>
ANYBIT_INLINE typename I::F read_offsets(const Matrix& m, const uint8_t* tile, int64_t block,
                                         int part) {
    const uint8_t* offsets = tile + m.offsets_at + (block >> m.group_shift) * m.scale_stride;
    if (m.scale_type == ScaleType::kInt8)
        return I::to_float(I::load_int8(offsets + part * I::kRows));
    const uint8_t* halves = offsets + 2 * part * I::kRows;
    return I::mul(I::load_float16(halves), I::load_float16(halves + (m.scales_at - m.offsets_at)));
}

template <class I>
ANYBIT_INLINE typename I::F read_row_floats(const uint8_t* section, int part) {
    return I::load_float(reinterpret_cast<const float*>(section) + part * I::kRows);
}

// Moves a later block from L2 into L1, which gives one token a tenth more on Zen 4. Narrower
// registers are bound by their instructions, and gain nothing.
template <class I, int Bits>
ANYBIT_INLINE void prefetch_near(const uint8_t* block) {
    constexpr int kAhead = 1536;
    unroll<I::kRows == kTileRows ? Bits : 0>([&](int line) ANYBIT_LAMBDA {
        __builtin_prefetch(
            reinterpret_cast<const void*>(uintptr_t(block) + kAhead + line * kLineBytes));
    });
}

// A small model may fit in L3, and should stay there.
template <class I>
ANYBIT_INLINE bool is_read_once(const Matrix& m) {
    return I::kRows == kTileRows && bypasses_caches && m.bytes > 640 << 10;
}

// For one token: Lines lines from `far` on, and what keeps `block` supplied.
template <class I, int Bits, int Lines>
ANYBIT_INLINE void prefetch_for_one(uintptr_t far, const uint8_t* block, bool read_once) {
    if (read_once) {
        unroll<Lines>([&](int line) ANYBIT_LAMBDA {
            __builtin_prefetch(reinterpret_cast<const void*>(far + line * kLineBytes), 0, 0);
        });
    } else {
        unroll<Lines>([&](int line) ANYBIT_LAMBDA { prefetch(far + line * kLineBytes); });
        prefetch_near<I, Bits>(block);
    }
}

// Asks for a tile's worth of memory, some way ahead, in even portions over the tile's blocks.
// The hardware's own prefetcher stops at each page and starts too late.
template <int Bits>
class Prefetcher {
  public:
    ANYBIT_INLINE Prefetcher(const Matrix& m, const uint8_t* tile)
        : next_(reinterpret_cast<uintptr_t>(tile) + m.codes_at + prefetch_bytes),
          stride_(m.tile_bytes / m.blocks) {}

    ANYBIT_INLINE void advance() {
        unroll<Bits + 1>([&](auto line) ANYBIT_LAMBDA { prefetch(next_ + line * kLineBytes); });
        next_ += stride_;
    }

    template <class I>
    ANYBIT_INLINE void advance_for_one(const uint8_t* block, bool read_once) {
        prefetch_for_one<I, Bits, Bits + 1>(next_, block, read_once);
        next_ += stride_;
    }

  private:
    uintptr_t next_, stride_;
};

// Adds the bias to one token's results for a tile, and stores the rows that exist.
template <class I, class P>
ANYBIT_INLINE void store_tile(const P& p, int64_t tile, int64_t token, const float* results) {
    const int64_t first = tile * kTileRows, rows = p.matrix.rows - first;
    float* y = p.y + token * p.matrix.rows + first;
    if (rows < kTileRows) {
        for (int64_t row = 0; row < rows; ++row)
            y[row] = p.bias ? results[row] + p.bias[first + row] : results[row];
        return;
    }
    for (int row = 0; row < kTileRows; row += I::kRows) {
        const auto v = I::load_float(results + row);
        I::store_float(y + row, p.bias ? I::add(v, I::load_float(p.bias + first + row)) : v);
    }
}

}  // namespace
}  // namespace anybit
