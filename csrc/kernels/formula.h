// The terms of a formula: a function of each column, or a reduction over runs of them.
#pragma once

#include "elementwise.h"

namespace anybit {
namespace {

// Two halves reach zero and infinity, which `exponential` stops short of.
template <class I>
ANYBIT_INLINE typename I::F unbounded_exponential(typename I::F x) {
    const auto root = exponential<I>(I::mul(x, I::splat(0.5f)));
    return I::mul(root, root);
}

// Near zero a series takes over, since 2 * sigmoid(2x) - 1 cancels there.
template <class I>
ANYBIT_INLINE typename I::F hyperbolic_tangent(typename I::F x) {
    const auto square = I::mul(x, x);
    auto series = I::splat(62.0f / 2835);
    constexpr float kTaylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
    for (const float coefficient : kTaylor) series = I::fma(series, square, I::splat(coefficient));
    return square < I::splat(0.09f) ? I::mul(x, series) : capped<I>(x, 1);
}

// max(x, 0) + log(1 + u), where u = exp(-|x|) and log(1 + u) = 2 atanh(u / (2 + u)).
template <class I>
ANYBIT_INLINE typename I::F softplus(typename I::F x) {
    const auto u = exponential<I>(I::sub(I::splat(0), I::abs(x)));
    const auto s = I::div(u, I::add(u, I::splat(2))), square = I::mul(s, s);
    auto series = I::splat(2.0f / 13);
    for (int odd = 11; odd > 0; odd -= 2) series = I::fma(series, square, I::splat(2.0f / odd));
    return I::fma(series, s, I::max(I::splat(0), x));
}

template <class I>
void apply(Function function, const float* const* operands, float* out, int64_t count) {
    using F = typename I::F;
    const float *x = operands[0], *y = operands[1], *z = operands[2];
    const F zero = I::splat(0), one = I::splat(1);
    const auto unary = [&](auto&& of) ANYBIT_LAMBDA { map_floats<I>(x, nullptr, out, count, of); };
    const auto binary = [&](auto&& of) ANYBIT_LAMBDA {
        int64_t at = 0;
        for (; at + I::kRows <= count; at += I::kRows)
            I::store_float(out + at, of(I::load_float(x + at), I::load_float(y + at)));
        for (; at < count; ++at) out[at] = of(I::splat(x[at]), I::splat(y[at]))[0];
    };
    // The traits lack these, and compilers vectorize the loop where the CPU has them.
    const auto scalar = [&](auto&& of) ANYBIT_LAMBDA {
        for (int64_t at = 0; at < count; ++at) out[at] = of(at);
    };
    switch (function) {
        case Function::kSilu:
            return activate<I>(Activation::kSilu, x, nullptr, out, count);
        case Function::kGelu:
            return activate<I>(Activation::kGelu, x, nullptr, out, count);
        case Function::kGeluTanh:
            return activate<I>(Activation::kGeluTanh, x, nullptr, out, count);
        case Function::kRelu:
            return activate<I>(Activation::kRelu, x, nullptr, out, count);
        case Function::kNeg:
            return unary([](F a) { return -a; });
        case Function::kAbs:
            return unary([](F a) { return I::abs(a); });
        case Function::kExp:
            return unary([](F a) { return unbounded_exponential<I>(a); });
        case Function::kTanh:
            return unary([](F a) { return hyperbolic_tangent<I>(a); });
        case Function::kSigmoid:
            return unary([&](F a) { return times_sigmoid<I>(one, a); });
        case Function::kSoftplus:
            return unary([](F a) { return softplus<I>(a); });
        case Function::kFloor:
            return scalar([&](int64_t at) { return __builtin_floorf(x[at]); });
        case Function::kSqrt:
            return scalar([&](int64_t at) { return __builtin_sqrtf(x[at]); });
        case Function::kRsqrt:
            return scalar([&](int64_t at) { return 1 / __builtin_sqrtf(x[at]); });
        case Function::kLog:
            return scalar([&](int64_t at) { return __builtin_logf(x[at]); });
        case Function::kAdd:
            return binary([](F a, F b) { return I::add(a, b); });
        case Function::kSub:
            return binary([](F a, F b) { return I::sub(a, b); });
        case Function::kMul:
            return binary([](F a, F b) { return I::mul(a, b); });
        case Function::kDiv:
            return binary([](F a, F b) { return I::div(a, b); });
        case Function::kMin:  // a NaN on either side spreads
            return binary([](F a, F b) -> F { return ((a < b) | (a != a)) ? a : b; });
        case Function::kMax:
            return binary([](F a, F b) -> F { return ((a > b) | (a != a)) ? a : b; });
        case Function::kGreater:
            return binary([&](F a, F b) -> F { return a > b ? one : zero; });
        case Function::kEqual:
            return binary([&](F a, F b) -> F { return a == b ? one : zero; });
        case Function::kWhere:
            return scalar([&](int64_t at) {
                const float chosen = y[at], other = z[at];
                return x[at] != 0 ? chosen : other;
            });
    }
}

template <class I, bool Largest>
ANYBIT_INLINE float reduced(const float* x, int64_t count) {
    const auto both = [](float a, float b) { return Largest ? larger(a, b) : a + b; };
    float total = Largest ? x[0] : 0;
    int64_t at = 0;
    if (count >= I::kRows) {
        auto totals = I::load_float(x);
        for (at = I::kRows; at + I::kRows <= count; at += I::kRows)
            totals = (Largest ? I::max : I::add)(totals, I::load_float(x + at));
        float four[4];
        (Largest ? I::fold_max : I::fold_add)(totals, four);
        total = both(both(four[0], four[1]), both(four[2], four[3]));
    }
    for (; at < count; ++at) total = both(total, x[at]);
    return total;
}

template <class I>
void reduce(Function function, int64_t group, const float* x, float* out, int64_t count) {
    for (int64_t first = 0; first < count; first += group) {
        const float total = function == Function::kMax ? reduced<I, true>(x + first, group)
                                                       : reduced<I, false>(x + first, group);
        for (int64_t at = 0; at < group; ++at) out[first + at] = total;
    }
}

}  // namespace
}  // namespace anybit
