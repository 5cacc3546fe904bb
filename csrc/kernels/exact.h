// Products with float activations and exactly dequantized weights. Both kernels sum the same
// runs of columns in the same order, so here too a token's result ignores its batch.
#pragma once

#include "tile.h"
#include "trellis/tile.h"

namespace anybit {
namespace {

// Calls use(column, weights) for each column of a block, with one part's weights in float.
template <class I, bool FloatTable, class Use>
ANYBIT_INLINE void for_each_column(const Matrix& m, const uint8_t* tile, int64_t block, int part,
                                   const typename I::V* steps, Use&& use) {
    const auto row_scales = read_row_floats<I>(tile + m.row_scales_at, part);
    // A trellis level is twice its byte, plus one.
    const auto scales =
        I::mul(is_trellis(m) ? I::splat(2) : read_scales<I>(m, tile, block, part), row_scales);
    auto offsets = is_trellis(m) ? row_scales : I::splat(0);
    if (m.has_offsets)
        offsets = I::mul(read_offsets<I>(m, tile, block, part),
                         read_row_floats<I>(tile + m.row_offsets_at, part));
    const auto bias = I::splat8(FloatTable ? 0 : m.code_bias);
    for (int step = 0; step < kSteps; ++step) {
        const auto values = I::sub8(steps[step], bias);
        unroll<4>([&](auto byte) ANYBIT_LAMBDA {
            constexpr int kByte = byte;
            const auto value = I::template signed_byte<kByte>(values);
            const auto entry =
                FloatTable ? I::lookup_float(header_of(m).float_table, value) : I::to_float(value);
            use(4 * step + kByte, I::fma(entry, scales, offsets));
        });
    }
}

// Reads all parts of a block. A float table is looked up later, so its codes pass unchanged.
template <class I>
ANYBIT_NOINLINE void read_block(const Matrix& m, const uint8_t* tile, int64_t block,
                                typename I::V (*steps)[kSteps]) {
    const uint8_t* tables =
        m.table_type == TableType::kFloat ? header_of(m).identity_tables : tables_of(m, tile);
    const uint8_t* codes = tile + m.codes_at + block * m.block_bytes;
    if (is_trellis(m)) {
        for (int64_t at = 0; at < m.block_bytes; at += kLineBytes)
            prefetch(reinterpret_cast<uintptr_t>(codes) + 2048 + at);
        return read_trellis_blocks<I>(m, tile, block, 1, steps[0], 0);
    }
    specialize_bits(m, [&](auto bits) ANYBIT_LAMBDA {
        constexpr int kBits = bits;
        unroll<kBits + 1>([&](auto line) ANYBIT_LAMBDA {
            prefetch(reinterpret_cast<uintptr_t>(codes) + 2048 + line * kLineBytes);
        });
        for (int part = 0; part < kParts<I>; ++part)
            read_steps<I, kBits>(codes, tables, part, steps[part]);
    });
}

constexpr int kFewExactTokens = 4;
constexpr int kRunBlocks = 4;

template <class I, bool FloatTable, int Tokens>
ANYBIT_NOINLINE void few_exact_tile(const Product& p, int64_t index) {
    const Matrix& m = p.matrix;
    const uint8_t* tile = tile_of(m, index);
    alignas(64) float totals[Tokens][kTileRows] = {};
    typename I::F runs[kParts<I>][Tokens] = {};
    for (int64_t block = 0; block < m.blocks; ++block) {
        typename I::V steps[kParts<I>][kSteps];
        read_block<I>(m, tile, block, steps);
        const float* x = p.columns + block * kBlockCols * Tokens;
        for (int part = 0; part < kParts<I>; ++part) {
            typename I::F sums[Tokens];
            unroll<Tokens>([&](auto t) ANYBIT_LAMBDA { sums[t] = runs[part][t]; });
            for_each_column<I, FloatTable>(
                m, tile, block, part, steps[part], [&](int col, auto weights) ANYBIT_LAMBDA {
                    unroll<Tokens>([&](auto t) ANYBIT_LAMBDA {
                        sums[t] = I::fma(weights, I::splat(x[col * Tokens + t]), sums[t]);
                    });
                });
            unroll<Tokens>([&](auto t) ANYBIT_LAMBDA {
                runs[part][t] = sums[t];
                if ((block + 1) % kRunBlocks && block + 1 < m.blocks) return;
                runs[part][t] = I::splat(0);
                float* total = totals[t] + part * I::kRows;
                I::store_float(total, I::add(I::load_float(total), sums[t]));
            });
        }
    }
    for (int t = 0; t < Tokens; ++t) store_tile<I>(p, index, t, totals[t]);
}

template <class I>
void few_exact(const Product& p, const Slice& slice) {
    specialize<1, 2, 3, kFewExactTokens>(int(p.tokens), [&](auto tokens) {
        constexpr int kTokens = tokens;
        const auto multiply = p.matrix.table_type == TableType::kFloat
                                  ? few_exact_tile<I, true, kTokens>
                                  : few_exact_tile<I, false, kTokens>;
        for (int64_t tile = slice.first_tile; tile < slice.end_tile; ++tile) multiply(p, tile);
    });
}

template <class I>
using FloatColumn = typename I::F[I::kPanelTiles * kParts<I>];

template <class I, bool FloatTable>
ANYBIT_NOINLINE void expand_exact(const Matrix& m, int64_t first_tile, int64_t first_block,
                                  int blocks, FloatColumn<I>* panel) {
    for (int member = 0; member < I::kPanelTiles; ++member) {
        const uint8_t* tile = tile_of(m, smaller(first_tile + member, m.tiles - 1));
        for (int b = 0; b < blocks; ++b) {
            typename I::V steps[kParts<I>][kSteps];
            read_block<I>(m, tile, first_block + b, steps);
            for (int part = 0; part < kParts<I>; ++part)
                for_each_column<I, FloatTable>(
                    m, tile, first_block + b, part, steps[part],
                    [&](int col, auto weights) ANYBIT_LAMBDA {
                        panel[b * kBlockCols + col][member * kParts<I> + part] = weights;
                    });
        }
    }
}

template <class I>
ANYBIT_NOINLINE void multiply_columns(const FloatColumn<I>* panel, int cols, const float* x,
                                      float* totals) {
    constexpr int kVectors = I::kPanelTiles * kParts<I>, kTokens = I::kExactTokens;
    typename I::F sums[kTokens][kVectors];
    const auto for_each_sum = [](auto&& body) ANYBIT_LAMBDA {
        unroll<kTokens>([&](auto t) ANYBIT_LAMBDA {
            unroll<kVectors>([&](auto v) ANYBIT_LAMBDA { body(t, v); });
        });
    };
    for_each_sum([&](int t, int v) ANYBIT_LAMBDA { sums[t][v] = I::splat(0); });
    for (int col = 0; col < cols; ++col, x += kTokens)
        for_each_sum([&](int t, int v) ANYBIT_LAMBDA {
            sums[t][v] = I::fma(panel[col][v], I::splat(x[t]), sums[t][v]);
        });
    for_each_sum([&](int t, int v) ANYBIT_LAMBDA {
        float* total =
            totals + (v / kParts<I> * kMaxSliceTokens + t) * kTileRows + v % kParts<I> * I::kRows;
        I::store_float(total, I::add(I::load_float(total), sums[t][v]));
    });
}

template <class I>
void many_exact(const Product& p, const Slice& slice) {
    const Matrix& m = p.matrix;
    const int64_t tokens = slice.end_token - slice.first_token;
    const int64_t padded = (tokens + I::kExactTokens - 1) / I::kExactTokens * I::kExactTokens;
    const auto expand =
        m.table_type == TableType::kFloat ? expand_exact<I, true> : expand_exact<I, false>;
    FloatColumn<I> panel[kRunBlocks * kBlockCols];
    alignas(64) float totals[I::kPanelTiles][kMaxSliceTokens * kTileRows];
    for (int64_t tile = slice.first_tile; tile < slice.end_tile; tile += I::kPanelTiles) {
        for (auto& member : totals) std::memset(member, 0, padded * kTileRows * sizeof(float));
        for (int64_t block = 0; block < m.blocks; block += kRunBlocks) {
            const int blocks = int(smaller<int64_t>(kRunBlocks, m.blocks - block));
            expand(m, tile, block, blocks, panel);
            for (int64_t token = 0; token < tokens; token += I::kExactTokens) {
                const int64_t at = (slice.first_token + token) * m.blocks + block * I::kExactTokens;
                multiply_columns<I>(panel, blocks * kBlockCols, p.columns + at * kBlockCols,
                                    totals[0] + token * kTileRows);
            }
        }
        for (int member = 0; member < I::kPanelTiles && tile + member < slice.end_tile; ++member)
            for (int64_t token = 0; token < tokens; ++token)
                store_tile<I>(p, tile + member, slice.first_token + token,
                              totals[member] + token * kTileRows);
    }
}

}  // namespace
}  // namespace anybit
