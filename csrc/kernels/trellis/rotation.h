// Between a trellis matrix's columns and the rotated basis that its codes are in, one token or row
// at a time. `work` has `rotation_floats`.
#pragma once

#include "tile.h"

namespace anybit {
namespace {

// The Walsh-Hadamard stages that stay within a register.
template <class I, int Distance = 1>
ANYBIT_INLINE typename I::F mix_lanes(typename I::F v) {
    if constexpr (Distance < I::kRows) {
        float signs[I::kRows];
        unroll<I::kRows>([&](int lane) ANYBIT_LAMBDA { signs[lane] = lane & Distance ? -1 : 1; });
        return mix_lanes<I, 2 * Distance>(
            I::fma(v, I::load_float(signs), I::template swap_lanes<Distance>(v)));
    }
    return v;
}

// Stages stages at once, the first of which pairs values that are `distance` apart.
template <class I, int Stages>
ANYBIT_INLINE void mix_vectors(float* values, int64_t width, int64_t distance) {
    constexpr int kCount = 1 << Stages;
    for (float* run = values; run < values + width; run += kCount * distance)
        for (float* at = run; at < run + distance; at += I::kRows) {
            typename I::F v[kCount];
            unroll<kCount>([&](int i) ANYBIT_LAMBDA { v[i] = I::load_float(at + i * distance); });
            unroll<Stages>([&](int stage) ANYBIT_LAMBDA {
                unroll<kCount>([&](int low) ANYBIT_LAMBDA {
                    const int high = low | 1 << stage;
                    const auto a = v[low], b = v[high];
                    if (low < high) v[low] = I::add(a, b), v[high] = I::sub(a, b);
                });
            });
            unroll<kCount>([&](int i) ANYBIT_LAMBDA { I::store_float(at + i * distance, v[i]); });
        }
}

// The cosine transform across the runs.
template <class I>
ANYBIT_INLINE void mix_runs(const Matrix& m, const float* values, float* out) {
    constexpr int kVectors = kBlockCols / I::kRows, kOutputs = 8 / kVectors;
    const int64_t run = m.hadamard_cols, runs = m.blocks * kBlockCols / run;
    const float* cosines = reinterpret_cast<const float*>(m.data + m.cosines_at);
    for (int64_t col = 0; col < run; col += kBlockCols)
        for (int64_t first = 0; first < runs; first += kOutputs) {
            typename I::F sums[kOutputs][kVectors] = {};
            const auto for_each_sum = [&](auto&& body) ANYBIT_LAMBDA {
                unroll<kOutputs>([&](int o) ANYBIT_LAMBDA {
                    unroll<kVectors>([&](int v) ANYBIT_LAMBDA {
                        body(sums[o][v], smaller(first + o, runs - 1), col + v * I::kRows);
                    });
                });
            };
            for (int64_t from = 0; from < runs; ++from)
                for_each_sum([&](auto& sum, int64_t to, int64_t at) ANYBIT_LAMBDA {
                    sum = I::fma(I::splat(cosines[to * runs + from]),
                                 I::load_float(values + from * run + at), sum);
                });
            for_each_sum([&](auto& sum, int64_t to, int64_t at)
                             ANYBIT_LAMBDA { I::store_float(out + to * run + at, sum); });
        }
}

// The rotation, which is its own inverse. Takes the first half of `work`, and returns either half.
template <class I>
ANYBIT_NOINLINE float* transform(const Matrix& m, float* work) {
    const int64_t width = m.blocks * kBlockCols, run = m.hadamard_cols;
    const auto factor = I::splat(1 / __builtin_sqrtf(float(run)));
    for (float* at = work; at < work + width; at += I::kRows)
        I::store_float(at, mix_lanes<I>(I::mul(I::load_float(at), factor)));
    int64_t distance = I::kRows;
    for (; 8 * distance <= run; distance *= 8) mix_vectors<I, 3>(work, width, distance);
    if (4 * distance == run) mix_vectors<I, 2>(work, width, distance);
    if (2 * distance == run) mix_vectors<I, 1>(work, width, distance);
    if (run == width) return work;
    mix_runs<I>(m, work, work + width);
    return work + width;
}

// out = x * the columns' scales. Both have the matrix's own width.
template <class I>
ANYBIT_INLINE void scale_columns(const Matrix& m, const float* x, float* out) {
    const uint8_t* scales = m.data + m.column_scales_at;
    const int64_t cols = m.cols;
    int64_t col = 0;
    for (; col + I::kRows <= cols; col += I::kRows)
        I::store_float(out + col,
                       I::mul(I::load_float(x + col), I::load_bfloat16(scales + 2 * col)));
    if (col == cols) return;
    float last[I::kRows];
    I::store_float(last, I::load_bfloat16(scales + 2 * col));
    for (int i = 0; col + i < cols; ++i) out[col + i] = x[col + i] * last[i];
}

// Calls visit(place in the blocks' order, place in the row) for each rotated column.
template <class Visit>
ANYBIT_INLINE void for_each_place(int64_t blocks, Visit&& visit) {
    for (int64_t block = 0; block < blocks; ++block)
        unroll<kBlockCols>([&](int i) ANYBIT_LAMBDA {
            visit(block * kBlockCols + i, segment_of(i / 4, i % 4) * blocks + block);
        });
}

// x: [cols]. Returns [padded width], within `work`.
template <class I>
ANYBIT_NOINLINE float* rotate(const Matrix& m, const float* x, float* work) {
    const int64_t width = m.blocks * kBlockCols;
    if (m.order) {
        for (int64_t col = 0; col < m.cols; ++col) work[col] = x[m.order[col]];
        x = work;
    }
    scale_columns<I>(m, x, work);
    for (int64_t col = m.cols; col < width; ++col) work[col] = 0;
    return transform<I>(m, work);
}

// The transpose of `rotate`, from the blocks' order and without the matrix's own.
template <class I>
void rotate_back(const Matrix& m, const float* rotated, float* work, float* out) {
    for_each_place(m.blocks,
                   [&](int64_t from, int64_t to) ANYBIT_LAMBDA { work[to] = rotated[from]; });
    scale_columns<I>(m, transform<I>(m, work), out);
}

template <class I>
void dequantize_trellis(const Matrix& m, int64_t row, float* work, float* out) {
    constexpr int kRun = 8;
    const uint8_t* tile = tile_of(m, row / kTileRows);
    const int64_t blocks = m.blocks, place = row % kTileRows;
    uint8_t* bytes = reinterpret_cast<uint8_t*>(work + blocks * kBlockCols);
    const uint8_t bias = uint8_t(m.code_bias);
    for (int64_t first = 0; first < blocks; first += kRun) {
        typename I::V steps[kRun][kParts<I>][kSteps];
        const int64_t count = smaller<int64_t>(kRun, blocks - first);
        read_trellis_blocks<I>(m, tile, first, count, steps[0][0], kParts<I> * kSteps);
        for (int64_t t = 0; t < count; ++t)
            for (int step = 0; step < kSteps; ++step) {
                const uint8_t* lane =
                    reinterpret_cast<const uint8_t*>(&steps[t][place / I::kRows][step]) +
                    place % I::kRows * 4;
                for (int byte = 0; byte < 4; ++byte)
                    bytes[segment_of(step, byte) * blocks + first + t] = uint8_t(lane[byte] - bias);
            }
    }
    const float scale = reinterpret_cast<const float*>(tile + m.row_scales_at)[place];
    for (int64_t col = 0; col < blocks * kBlockCols; col += I::kRows)
        I::store_float(work + col, I::fma(I::to_float(I::load_int8(bytes + col)),
                                          I::splat(2 * scale), I::splat(scale)));
    scale_columns<I>(m, transform<I>(m, work), out);
}

}  // namespace
}  // namespace anybit
