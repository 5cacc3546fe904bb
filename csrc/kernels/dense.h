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

// Sums for Rows rows of Strips times 16. Each is one chain in the order of k, whatever the shape.
template <class I, Element E, int Rows, int Strips = 1>
struct SixteenWide {
    static constexpr int kRowBytes = kTileRows * element_bytes(E);
    static constexpr int kVectors = Strips * kParts<I>;
    typename I::F sums[Rows][kVectors] = {};

    // sums[r][s] += a[r * stride + k] * strips[s][k], for k below count, a multiple of Step. Unless
    // `ahead` is null, as many bytes are prefetched from each of its strips.
    template <int Step>
    ANYBIT_INLINE void add(const float* a, int64_t stride, const uint8_t* const* strips,
                           int64_t count, const uint8_t* const* ahead) {
        for (int64_t at = 0; at < count * kRowBytes; at += Step * kRowBytes, a += Step) {
            if (ahead)
                unroll<Strips>([&](auto s) ANYBIT_LAMBDA {
                    for (int line = 0; line < Step * kRowBytes; line += kLineBytes)
                        prefetch(uintptr_t(ahead[s]) + at + line);
                });
            unroll<Step>([&](auto k) ANYBIT_LAMBDA {
                typename I::F row[kVectors];
                unroll<kVectors>([&](auto v) ANYBIT_LAMBDA {
                    row[v] = load_elements<I, E>(strips[v / kParts<I>] + at + k * kRowBytes +
                                                 v % kParts<I> * I::kRows * element_bytes(E));
                });
                unroll<Rows>([&](auto r) ANYBIT_LAMBDA {
                    const auto factor = I::splat(a[r * stride + k]);
                    unroll<kVectors>([&](auto v) ANYBIT_LAMBDA {
                        sums[r][v] = I::fma(row[v], factor, sums[r][v]);
                    });
                });
            });
        }
    }

    // The first `strips` of each row.
    ANYBIT_INLINE void store(float* out, int64_t stride, int strips = Strips) const {
        unroll<kVectors>([&](auto v) ANYBIT_LAMBDA {
            if (v < strips * kParts<I>)
                unroll<Rows>([&](auto r) ANYBIT_LAMBDA {
                    I::store_float(out + r * stride + v * I::kRows, sums[r][v]);
                });
        });
    }
};

template <class I, Element E, int Tokens>
ANYBIT_NOINLINE void dense_tile(const DenseProduct& p, int64_t tile, int64_t token) {
    const int64_t cols = p.matrix.cols;
    SixteenWide<I, E, Tokens> product;
    const uint8_t* weights = p.matrix.data + tile * cols * product.kRowBytes;
    const auto* ahead = reinterpret_cast<const uint8_t*>(uintptr_t(weights) + 2 * prefetch_bytes);
    product.template add<1>(p.x + token * cols, cols, &weights, cols, &ahead);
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
