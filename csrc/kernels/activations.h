// Prepares one token's activations for the int8 kernels or for the float ones.
#pragma once

#include <cfloat>

#include "api.h"
#include "trellis/rotation.h"
#include "unroll.h"

namespace anybit {
namespace {

// Rounds to the nearest integer, for magnitudes below 2^22.
template <class I>
ANYBIT_INLINE typename I::F round_nearest(typename I::F v) {
    const auto shift = I::splat(12582912.0f);
    return I::sub(I::add(v, shift), shift);
}

// The most that the sizes of a narrow sum's 16 activations may total. Each may round up by a half.
constexpr float narrow_sum_limit(int bias) { return float(32768 / bias - 9); }

constexpr int32_t narrow_unbias(int bias, int low_sum, int high_sum) {
    return int32_t(uint32_t(-bias * high_sum) << 16 | (uint32_t(-bias * low_sum) & 0xffff));
}

// Returns the sum of the values that `out` now stands for.
//
// AVX2 has no 32-bit dot product, and widening after every multiply would halve its speed. So it
// adds a whole block in 16 bits, letting the sums wrap: columns 0 and 1 of each four go to one
// sum, 2 and 3 to another. The final sums are exact if their true values fit. With weights of at
// most `bias` in size they do when each sum's activations total under 32768 / bias in size, and we
// choose a scale that ensures it. Blocks with an outlier, where rounding hurts, already comply.
template <class I>
ANYBIT_INLINE float quantize_block(const float* x, int bias, ActivationBlock& out) {
    using F = typename I::F;
    constexpr int kVectors = kBlockCols / I::kRows;
    F values[kVectors];
    F top = I::splat(0), total = top;
    unroll<kVectors>([&](auto i) ANYBIT_LAMBDA {
        values[i] = I::load_float(x + i * I::kRows);
        top = I::max(top, I::abs(values[i]));
        total = I::add(total, I::abs(values[i]));
    });
    float tops[4], totals[4];
    I::fold_max(top, tops);
    I::fold_add(total, totals);
    const float low_pairs = totals[0] + totals[1], high_pairs = totals[2] + totals[3];
    float scale = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])) * (1.0f / 127);
    const bool narrow = I::kNarrowSums && bias <= kTableBias;
    if (narrow) scale = larger(scale, larger(low_pairs, high_pairs) / narrow_sum_limit(bias));
    const float size = low_pairs + high_pairs;
    if (!(size <= FLT_MAX && scale >= FLT_MIN)) {
        std::memset(&out, 0, sizeof out);
        out.scale = size - size;  // zero, or NaN for a NaN or an infinity, which must spread
        return out.scale;
    }
    const F inverse = I::splat(1 / scale);
    total = I::splat(0);
    unroll<kVectors>([&](auto i) ANYBIT_LAMBDA {
        const F rounded = round_nearest<I>(I::mul(values[i], inverse));
        I::store_int8(out.values + i * I::kRows, rounded);
        total = I::add(total, rounded);
    });
    I::fold_add(total, totals);
    const int low = int(totals[0] + totals[1]), high = int(totals[2] + totals[3]);
    out.scale = scale;
    if (narrow)
        out.unbias = narrow_unbias(bias, low, high);
    else
        out.unbias = bias > kTableBias && I::kSignedWide ? 0 : -bias * (low + high);
    return scale * float(low + high);
}

template <class I>
void prepare_int8(const Product& p, int64_t token) {
    const Matrix& m = p.matrix;
    const int place = int(token % p.interleave);
    ActivationBlock* out = p.blocks + (token - place) * m.blocks + place;
    for (int64_t block = 0; block < m.blocks; ++block, out += p.interleave) {
        if (token >= p.tokens) {
            std::memset(out, 0, sizeof *out);
            continue;
        }
        const float* x = p.x + token * m.cols + block * kBlockCols;
        float padded[kBlockCols];
        if (const int64_t left = m.cols - block * kBlockCols; m.order) {
            const int32_t* order = m.order + block * kBlockCols;
            for (int col = 0; col < kBlockCols; ++col)
                padded[col] = col < left ? p.x[token * m.cols + order[col]] : 0;
            x = padded;
        } else if (left < kBlockCols) {
            std::memset(padded, 0, sizeof padded);
            std::memcpy(padded, x, left * sizeof(float));
            x = padded;
        }
        const float sum = quantize_block<I>(x, m.code_bias, *out);
        if (m.has_offsets) p.block_sums[token * m.blocks + block] = sum;
    }
}

template <class I>
void prepare_exact(const Product& p, int64_t token) {
    const int64_t padded = p.matrix.blocks * kBlockCols;
    const int64_t cols = token < p.tokens ? p.matrix.cols : 0;
    const int place = int(token % p.interleave);
    float* out = p.columns + (token - place) * padded + place;
    if (cols && is_trellis(p.matrix)) {
        const float* x = rotate<I>(p.matrix, p.x + token * cols, p.work);
        return for_each_place(p.matrix.blocks, [&](int64_t to, int64_t from) ANYBIT_LAMBDA {
            out[to * p.interleave] = x[from];
        });
    }
    const int32_t* order = p.matrix.order;
    for (int64_t col = 0; col < cols; ++col)
        out[col * p.interleave] = p.x[token * cols + (order ? order[col] : col)];
    for (int64_t col = cols; col < padded; ++col) out[col * p.interleave] = 0;
}

}  // namespace
}  // namespace anybit
