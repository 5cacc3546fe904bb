// Gradients: int8 products with a matrix's transpose, from its packed form.
//
// Sums run down the columns, across rows that each have their own scale and table. So a square of
// 32 by 32 weights is dequantized, rounded to 7 bits with a scale for each column, and laid out as
// a panel for the forward kernel. That adds an error of about 1%, and 4% to the time of 512 tokens.
#pragma once

#include <cfloat>

#include "exact.h"
#include "int8.h"

namespace anybit {
namespace {

constexpr int kSquareTiles = kBlockCols / kTileRows;
constexpr int kSquaresInCache = 16;

// Together these have a row for each column of a block.
template <class I>
using TransposedPanels = PanelBlock<I>[kSquareTiles / I::kPanelTiles][kSquaresInCache];

template <class I, bool FloatTable>
ANYBIT_INLINE void read_square(const Matrix& m, int64_t square, int64_t block,
                               float (*columns)[kBlockCols]) {
    for (int member = 0; member < kSquareTiles; ++member) {
        const uint8_t* tile = tile_of(m, smaller(square * kSquareTiles + member, m.tiles - 1));
        // Tiles lie far apart, where no hardware prefetcher follows.
        const uintptr_t next = reinterpret_cast<uintptr_t>(tile) + kSquareTiles * m.tile_bytes;
        for (int64_t at = 0; at < m.block_bytes; at += kLineBytes)
            prefetch(next + m.codes_at + block * m.block_bytes + at);
        typename I::V steps[kParts<I>][kSteps];
        read_block<I>(m, tile, block, steps);
        for (int part = 0; part < kParts<I>; ++part)
            for_each_column<I, FloatTable>(
                m, tile, block, part, steps[part], [&](int col, auto weights) ANYBIT_LAMBDA {
                    I::store_float(columns[col] + member * kTileRows + part * I::kRows, weights);
                });
    }
    for (int64_t row = m.rows - square * kBlockCols; row < kBlockCols; ++row)
        for (int col = 0; col < kBlockCols; ++col) columns[col][row] = 0;
}

// Returns the scale of the 32 bytes, which carry the tables' bias.
template <class I>
ANYBIT_INLINE float round_column(const float* column, int8_t* bytes) {
    auto top = I::splat(0);
    for (int row = 0; row < kBlockCols; row += I::kRows)
        top = I::max(top, I::abs(I::load_float(column + row)));
    float tops[4];
    I::fold_max(top, tops);
    const float scale = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])) * (1.0f / 63);
    const auto inverse = I::splat(scale >= FLT_MIN ? 1 / scale : 0);
    for (int row = 0; row < kBlockCols; row += I::kRows) {
        const auto biased = I::fma(I::load_float(column + row), inverse, I::splat(kTableBias));
        I::store_int8(bytes + row, round_nearest<I>(I::min(biased, I::splat(127))));
    }
    return scale;
}

template <class I, bool FloatTable>
ANYBIT_NOINLINE void expand_transposed(const Matrix& matrix, int64_t first_square, int squares,
                                       int64_t block, TransposedPanels<I>& panels) {
    const Matrix m = matrix;
    for (int square = 0; square < squares; ++square) {
        alignas(64) float columns[kBlockCols][kBlockCols], scales[kBlockCols];
        alignas(64) int8_t bytes[kBlockCols][kBlockCols];
        read_square<I, FloatTable>(m, first_square + square, block, columns);
        for (int col = 0; col < kBlockCols; ++col)
            scales[col] = round_column<I>(columns[col], bytes[col]);
        for (int v = 0; v < kBlockCols / I::kRows; ++v) {
            PanelBlock<I>& out = panels[v / kPanelVectors<I>][square];
            typename I::V* steps = out.steps[v % kPanelVectors<I>];
            for (int step = 0; step < kSteps; ++step) {
                int32_t words[I::kRows];
                for (int lane = 0; lane < I::kRows; ++lane)
                    words[lane] = four_bytes(bytes[v * I::kRows + lane] + 4 * step);
                steps[step] = I::load(words);
            }
            if constexpr (I::kTokenPairs) I::pair_rows(steps);
            out.scales[v % kPanelVectors<I>] = I::load_float(scales + v * I::kRows);
        }
    }
}

// `p` has the transpose's shape, and activations prepared for `many`. Computes the outputs for one
// block of the matrix's columns, for at most kMaxSliceTokens tokens.
template <class I>
void transposed_int8(const Product& p, const Matrix& m, int64_t block) {
    constexpr int kWidth = I::kInt8Tokens;
    const int64_t passes = (p.tokens + kWidth - 1) / kWidth, all_squares = p.matrix.blocks;
    const auto expand = m.table_type == TableType::kFloat ? expand_transposed<I, true>
                                                          : expand_transposed<I, false>;
    TransposedPanels<I> panels;
    alignas(64) float totals[kSquareTiles][kMaxSliceTokens * kTileRows];
    for (auto& member : totals) std::memset(member, 0, passes * kWidth * kTileRows * sizeof(float));
    for (int64_t first = 0; first < all_squares; first += kSquaresInCache) {
        const int squares = int(smaller<int64_t>(kSquaresInCache, all_squares - first));
        expand(m, first, squares, block, panels);
        for (int64_t token = 0; token < p.tokens; token += kWidth) {
            const ActivationBlock* x = p.blocks + token * all_squares + first * kWidth;
            for (int member = 0; member < kSquareTiles; member += I::kPanelTiles)
                multiply_panel<I, false, false, kWidth>(panels[member / I::kPanelTiles], squares, x,
                                                        kWidth * all_squares * sizeof *x,
                                                        totals[member] + token * kTileRows, 0);
        }
    }
    for (int64_t token = 0; token < p.tokens; ++token)
        for (int member = 0; member < kSquareTiles; ++member)
            if (const int64_t tile = block * kSquareTiles + member; tile < p.matrix.tiles)
                store_tile<I>(p, tile, token, totals[member] + token * kTileRows);
}

}  // namespace
}  // namespace anybit
