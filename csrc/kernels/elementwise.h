// Activation functions, on a vector exponential.
#pragma once

#include "api.h"
#include "unroll.h"

namespace anybit {
namespace {

// Good to about two units in the last place. The argument is clamped to -60..60, which keeps
// later products clear of slow subnormals and of infinities.
template <class I>
ANYBIT_INLINE typename I::F exponential(typename I::F x) {
    x = I::min(I::splat(60), I::max(I::splat(-60), x));
    // Adding 1.5 * 2^23 rounds x / ln 2 into the low bits; the 127 is the exponent's bias.
    const auto shift = I::splat(12582912.0f + 127);
    const auto shifted = I::fma(x, I::splat(1.44269504f), shift), n = I::sub(shifted, shift);
    const auto r = I::fma(n, I::splat(2.12194440e-4f), I::fma(n, I::splat(-0.693359375f), x));
    constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    auto series = I::splat(1.0f / 720);
    for (const float coefficient : kTaylor) series = I::fma(series, r, I::splat(coefficient));
    return I::mul(series, I::as_float(I::template shift_left<23>(I::as_bits(shifted))));
}

// x * sigmoid(z)
template <class I>
ANYBIT_INLINE typename I::F times_sigmoid(typename I::F x, typename I::F z) {
    return I::div(x, I::add(I::splat(1), exponential<I>(I::sub(I::splat(0), z))));
}

// cap * tanh(x / cap)
template <class I>
ANYBIT_INLINE typename I::F capped(typename I::F x, float cap) {
    return I::sub(times_sigmoid<I>(I::splat(2 * cap), I::mul(x, I::splat(2 / cap))), I::splat(cap));
}

template <class I>
ANYBIT_INLINE typename I::F activated(Activation kind, typename I::F x) {
    if (kind == Activation::kSilu) return times_sigmoid<I>(x, x);
    const auto square = I::mul(x, x), positive = I::max(I::splat(0), x);
    if (kind == Activation::kRelu) return positive;
    if (kind == Activation::kGeluTanh)
        return times_sigmoid<I>(
            x, I::mul(x, I::fma(square, I::splat(0.0713548163f), I::splat(1.59576912f))));
    // erfc by Abramowitz and Stegun's 7.1.26, good to 1.5e-7.
    const auto t =
        I::div(I::splat(1), I::fma(I::abs(x), I::splat(0.3275911f * 0.70710678f), I::splat(1)));
    constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    auto series = I::splat(1.061405429f);
    for (const float coefficient : kTerms) series = I::fma(series, t, I::splat(coefficient));
    const auto tail = I::mul(series, exponential<I>(I::mul(square, I::splat(-0.5f))));
    return I::fma(I::mul(I::abs(x), I::splat(-0.5f)), tail, positive);
}

// out = function(x) * factors, where `factors` may be null.
template <class I, class Function>
ANYBIT_INLINE void map_floats(const float* x, const float* factors, float* out, int64_t count,
                              Function&& function) {
    int64_t at = 0;
    for (; at + I::kRows <= count; at += I::kRows) {
        const auto y = function(I::load_float(x + at));
        I::store_float(out + at, factors ? I::mul(y, I::load_float(factors + at)) : y);
    }
    if (at == count) return;
    float rest[I::kRows] = {};
    std::memcpy(rest, x + at, (count - at) * sizeof(float));
    I::store_float(rest, function(I::load_float(rest)));
    for (int i = 0; at + i < count; ++i)
        out[at + i] = factors ? rest[i] * factors[at + i] : rest[i];
}

template <class I>
void activate(Activation kind, const float* x, const float* gate, float* out, int64_t count) {
    map_floats<I>(x, gate, out, count, [&](auto v) ANYBIT_LAMBDA { return activated<I>(kind, v); });
}

template <class I>
void soft_cap(const float* x, float cap, float* out, int64_t count) {
    map_floats<I>(x, nullptr, out, count, [&](auto v) ANYBIT_LAMBDA { return capped<I>(v, cap); });
}

}  // namespace
}  // namespace anybit
