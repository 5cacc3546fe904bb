// Float rows times rows of 16 stored elements: unquantized layers, and both halves of attention.
#pragma once

#include "tile.h"

namespace anybit {
namespace {

constexpr int element_bytes(Element element) {
    return element == Element::kFloat32 ? 4 : element == Element::kInt8 ? 1 : 2;
}

template <class I, Element E>
ANYBIT_INLINE typename I::F load_elements(const uint8_t* p) {
    if constexpr (E == Element::kFloat32) return I::load_float(reinterpret_cast<const float*>(p));
    if constexpr (E == Element::kFloat16) return I::load_float16(p);
    if constexpr (E == Element::kBFloat16) return I::load_bfloat16(p);
    if constexpr (E == Element::kInt8) return I::to_float(I::load_int8(p));
}

// Sums for Rows rows of 16. Each is one chain in the order of k, whatever Rows is.
template <class I, Element E, int Rows>
struct SixteenWide {
    static constexpr int kRowBytes = kTileRows * element_bytes(E);
    typename I::F sums[Rows][kParts<I>] = {};

    // sums[r] += a[r * stride + k] * b[k], for k below count, a multiple of Step. Unless `ahead`
    // is 0, as many bytes are prefetched from there.
    template <int Step>
    ANYBIT_INLINE void add(const float* a, int64_t stride, const uint8_t* b, int64_t count,
                           uintptr_t ahead) {
        for (int64_t first = 0; first < count; first += Step, a += Step, b += Step * kRowBytes) {
            if (ahead)
                for (int at = 0; at < Step * kRowBytes; at += kLineBytes)
                    prefetch(ahead + first * kRowBytes + at);
            unroll<Step>([&](auto k) ANYBIT_LAMBDA {
                typename I::F row[kParts<I>];
                unroll<kParts<I>>([&](auto part) ANYBIT_LAMBDA {
                    row[part] =
                        load_elements<I, E>(b + k * kRowBytes + part * I::kRows * element_bytes(E));
                });
                unroll<Rows>([&](auto r) ANYBIT_LAMBDA {
                    const auto factor = I::splat(a[r * stride + k]);
                    unroll<kParts<I>>([&](auto part) ANYBIT_LAMBDA {
                        sums[r][part] = I::fma(row[part], factor, sums[r][part]);
                    });
                });
            });
        }
    }

    ANYBIT_INLINE void store(float* out, int64_t stride) const {
        unroll<Rows>([&](auto r) ANYBIT_LAMBDA {
            unroll<kParts<I>>([&](auto part) ANYBIT_LAMBDA {
                I::store_float(out + r * stride + part * I::kRows, sums[r][part]);
            });
        });
    }
};

template <class I, Element E, int Tokens>
ANYBIT_NOINLINE void dense_tile(const DenseProduct& p, int64_t tile, int64_t token) {
    const int64_t cols = p.matrix.cols;
    SixteenWide<I, E, Tokens> product;
    const uint8_t* weights = p.matrix.data + tile * cols * product.kRowBytes;
    product.template add<1>(p.x + token * cols, cols, weights, cols,
                            reinterpret_cast<uintptr_t>(weights) + 1024);
    float results[Tokens * kTileRows];
    product.store(results, kTileRows);
    for (int t = 0; t < Tokens; ++t) store_tile<I>(p, tile, token + t, results + t * kTileRows);
}

template <class I>
void dense(const DenseProduct& p, int64_t tile, int64_t token, int64_t end_token) {
    specialize<0, 1, 2>(int(p.matrix.element), [&](auto element) {
        constexpr Element kElement = Element(int(element));
        for (; token + 6 <= end_token; token += 6) dense_tile<I, kElement, 6>(p, tile, token);
        for (; token + 2 <= end_token; token += 2) dense_tile<I, kElement, 2>(p, tile, token);
        if (token < end_token) dense_tile<I, kElement, 1>(p, tile, token);
    });
}

}  // namespace
}  // namespace anybit
