// Attention over one segment of a paged cache, in float. attention_api.h describes the pages.
#pragma once

#include <cfloat>

#include "activations.h"
#include "dense.h"
#include "elementwise.h"

namespace anybit {
namespace {

ANYBIT_INLINE uint8_t* page_of(const HeadCache& cache, int32_t index) {
    return cache.data + cache.pages[index] * cache.page_stride;
}

ANYBIT_INLINE int stored_value_width(const HeadCache& cache) {
    return cache.latent ? 0 : cache.value_width;
}

// 16 for the keys, then 16 for the values.
ANYBIT_INLINE float* scales_of(const HeadCache& cache, uint8_t* page) {
    return reinterpret_cast<float*>(page +
                                    (cache.key_width + stored_value_width(cache)) * kPageTokens);
}

// The cache must hold only finite numbers: a page is reused, and its stale positions are
// multiplied by zero.
ANYBIT_INLINE float within(float value, float limit) {
    return value > -limit ? smaller(value, limit) : -limit;
}

// Returns the scale of an int8 vector.
template <class I>
ANYBIT_INLINE float encode(Element element, const float* x, int width, uint8_t* out) {
    constexpr float kLargestHalf = 65504;
    float finite[kMaxHeadDim];
    for (int i = 0; i < width; ++i) finite[i] = within(x[i], kLargestHalf);
    if (element == Element::kFloat16) {
        for (int i = 0; i < width; i += I::kRows)
            I::store_float16(out + 2 * i, I::load_float(finite + i));
        return 1;
    }
    float top = 1e-20f;
    for (int i = 0; i < width; ++i) top = larger(top, larger(finite[i], -finite[i]));
    for (int i = 0; i < width; i += I::kRows)
        I::store_int8(reinterpret_cast<int8_t*>(out + i),
                      round_nearest<I>(I::mul(I::load_float(finite + i), I::splat(127 / top))));
    return top / 127;
}

template <class I>
void store_position(const HeadCache& cache, int32_t position, const float* key,
                    const float* value) {
    uint8_t* page = page_of(cache, position / kPageTokens);
    const int slot = position % kPageTokens, width = cache.key_width,
              value_width = stored_value_width(cache);
    uint8_t keys[2 * kMaxHeadDim], values[2 * kMaxHeadDim];
    const float key_scale = encode<I>(cache.element, key, width, keys),
                value_scale = encode<I>(cache.element, value, value_width, values);
    specialize<1, 2>(element_bytes(cache.element), [&](auto size) {
        for (int i = 0; i < width; ++i)
            std::memcpy(page + (i * kPageTokens + slot) * size, keys + i * size, size);
        for (int i = 0; i < value_width; i += 16)
            std::memcpy(page + ((width + i) * kPageTokens + slot * 16) * size, values + i * size,
                        16 * size);
    });
    if (cache.element == Element::kInt8) {
        scales_of(cache, page)[slot] = key_scale;
        if (!cache.latent) scales_of(cache, page)[kPageTokens + slot] = value_scale;
    }
}

// Turns scores[first, end) into weights, zeroes the rest of [low, high), and writes the largest
// score and the sum of the weights to `extra`.
template <class I>
ANYBIT_NOINLINE void soft_max(float* scores, int low, int first, int end, int high, float softcap,
                              float* extra) {
    const auto fill_outside = [&](float value) {
        for (int i = low; i < smaller(first, high); ++i) scores[i] = value;
        for (int i = larger(end, low); i < high; ++i) scores[i] = value;
    };
    if (softcap) soft_cap<I>(scores + low, softcap, scores + low, high - low);
    fill_outside(-FLT_MAX);
    auto tops = I::splat(-FLT_MAX), sums = I::splat(0);
    for (int i = low; i < high; i += I::kRows) tops = I::max(tops, I::load_float(scores + i));
    float four[4];
    I::fold_max(tops, four);
    const float top = extra[0] = larger(larger(four[0], four[1]), larger(four[2], four[3]));
    for (int i = low; i < high; i += I::kRows)
        I::store_float(scores + i,
                       exponential<I>(I::sub(I::load_float(scores + i), I::splat(top))));
    fill_outside(0);
    for (int i = low; i < high; i += I::kRows) sums = I::add(sums, I::load_float(scores + i));
    I::fold_add(sums, four);
    extra[1] = (four[0] + four[1]) + (four[2] + four[3]);
}

// A segment's squares of 16 by 16 elements, in the order of their use: the keys of Strips pages at
// a time, then the values. Pages are too short for the hardware's prefetcher, but with this list a
// cold pass stays the same distance ahead throughout. A last group is filled up with repeats.
template <Element E, int Strips>
class Pieces {
  public:
    ANYBIT_INLINE Pieces(uint8_t* const* pages, int first, int end, const HeadCache& cache,
                         bool cold)
        : cold_(cold) {
        const int squares = cache.key_width / 16, value_squares = stored_value_width(cache) / 16;
        const uint8_t** out = list_;
        for (int p = first; p < end; p += Strips)
            for (int i = 0; i < squares; ++i)
                for (int s = 0; s < Strips; ++s)
                    *out++ = pages[smaller(p + s, end - 1)] + i * kBytes;
        for (int i = 0; i < value_squares; i += Strips)
            for (int p = first; p < end; ++p)
                for (int s = 0; s < Strips; ++s)
                    *out++ = pages[p] + (squares + smaller(i + s, value_squares - 1)) * kBytes;
        for (int i = 0; cold && i < kAhead; ++i) {
            out[i] = out[-1];
            for (int at = 0; at < kBytes; at += kLineBytes) prefetch(uintptr_t(list_[i]) + at);
        }
    }

    template <class Product>
    ANYBIT_INLINE void add_next(Product& product, const float* factors, int64_t stride) {
        product.template add<4>(factors, stride, next_, 16, cold_ ? next_ + kAhead : nullptr);
        next_ += Strips;
    }

  private:
    static constexpr int kBytes = 16 * 16 * element_bytes(E);
    static constexpr int kAhead = 4096 / kBytes;
    const uint8_t* list_[2 * kSegmentTokens / 16 * kMaxHeadDim / 16 + kAhead];
    const uint8_t* const* next_ = list_;
    const bool cold_;
};

// The weighted sums of a latent cache's values, which lie like its keys: a vector holds one
// dimension of many positions. So each lane sums its own positions, and the lanes are added last.
template <class I, Element E, int Count>
ANYBIT_NOINLINE void mix_latent(uint8_t* const* pages, int first_page, int end_page, int width,
                                const float* weights, float* states) {
    using F = typename I::F;
    constexpr int kBytes = element_bytes(E);
    const auto add_zipped = [](auto low, auto high) ANYBIT_LAMBDA {
        return I::as_bits(I::add(I::as_float(low), I::as_float(high)));
    };
    for (int i = 0; i < width; i += 4) {
        F sums[Count][4] = {};
        for (int p = first_page; p < end_page; ++p)
            unroll<kParts<I>>([&](auto part) ANYBIT_LAMBDA {
                F rows[4];
                unroll<4>([&](auto d) ANYBIT_LAMBDA {
                    rows[d] = load_elements<I, E>(
                        pages[p] + ((i + d) * kPageTokens + part * I::kRows) * kBytes);
                });
                unroll<Count>([&](auto q) ANYBIT_LAMBDA {
                    const F weight = I::load_float(weights + q * kSegmentTokens + p * kPageTokens +
                                                   part * I::kRows);
                    unroll<4>([&](auto d) ANYBIT_LAMBDA {
                        sums[q][d] = I::fma(rows[d], weight, sums[q][d]);
                    });
                });
            });
        unroll<Count>([&](auto q) ANYBIT_LAMBDA {
            const auto a = I::as_bits(sums[q][0]), b = I::as_bits(sums[q][1]),
                       c = I::as_bits(sums[q][2]), d = I::as_bits(sums[q][3]);
            const auto ab = add_zipped(I::zip32_low(a, b), I::zip32_high(a, b)),
                       cd = add_zipped(I::zip32_low(c, d), I::zip32_high(c, d));
            I::fold_add(I::as_float(add_zipped(I::zip64_low(ab, cd), I::zip64_high(ab, cd))),
                        states + q * (width + kStateExtra) + i);
        });
    }
}

template <class I, Element E, int Count>
ANYBIT_NOINLINE void attend_with(const HeadCache& cache, const Queries& queries, int32_t segment,
                                 float* states) {
    // As many sums as the registers hold, since each must wait for its last multiply.
    constexpr int kFitting = (I::kRows == kTileRows ? 24 : 8) / (Count * kParts<I>);
    constexpr int kStrips = kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1;
    const int32_t start = segment * kSegmentTokens, key_width = cache.key_width,
                  width = cache.value_width, state_size = width + kStateExtra;
    // These pages hold all that any query sees of the segment.
    const int first_page = larger(queries.firsts[0] - start, 0) / kPageTokens;
    const int end_page =
        (smaller(queries.ends[Count - 1] - start, kSegmentTokens) + kPageTokens - 1) / kPageTokens;
    if (first_page >= end_page) {  // the segment is for other queries of the same task
        std::memset(states, 0, Count * state_size * sizeof(float));
        return;
    }
    uint8_t* pages[kSegmentTokens / kPageTokens];
    for (int p = first_page; p < end_page; ++p) pages[p] = page_of(cache, start / kPageTokens + p);
    alignas(64) float scores[Count * kSegmentTokens];
    const auto apply_scales = [&](int which) {
        if constexpr (E == Element::kInt8)
            for (int p = first_page; p < end_page; ++p)
                for (int q = 0; q < Count; ++q)
                    for (int i = 0; i < kPageTokens; ++i)
                        scores[q * kSegmentTokens + p * kPageTokens + i] *=
                            scales_of(cache, pages[p])[which + i];
    };

    Pieces<E, kStrips> pieces(pages, first_page, end_page, cache, queries.cold);
    for (int p = first_page; p < end_page; p += kStrips) {
        SixteenWide<I, E, Count, kStrips> product;
        for (int i = 0; i < key_width; i += 16)
            pieces.add_next(product, queries.values + i, key_width);
        product.store(scores + p * kPageTokens, kSegmentTokens, end_page - p);
    }
    apply_scales(0);
    for (int q = 0; q < Count; ++q)
        soft_max<I>(scores + q * kSegmentTokens, first_page * kPageTokens,
                    queries.firsts[q] - start, queries.ends[q] - start, end_page * kPageTokens,
                    queries.softcap, states + q * state_size + width);
    apply_scales(cache.latent ? 0 : kPageTokens);
    if (cache.latent) {
        constexpr int kMost = I::kRows == kTileRows ? Count : 2;  // whose sums fit in registers
        unroll<(Count + kMost - 1) / kMost>([&](auto part) {
            constexpr int kFirst = part * kMost;
            mix_latent<I, E, (Count - kFirst < kMost ? Count - kFirst : kMost)>(
                pages, first_page, end_page, width, scores + kFirst * kSegmentTokens,
                states + kFirst * state_size);
        });
        return;
    }
    for (int i = 0; i < width; i += 16 * kStrips) {
        SixteenWide<I, E, Count, kStrips> product;
        for (int p = first_page; p < end_page; ++p)
            pieces.add_next(product, scores + p * kPageTokens, kSegmentTokens);
        product.store(states + i, state_size, (width - i) / 16);
    }
}

template <class I>
void attend(const HeadCache& cache, const Queries& queries, int32_t segment, float* states) {
    specialize<1, 2, 3, 4, 5, kMaxQueries>(queries.count, [&](auto count) {
        constexpr int kCount = count;
        const auto kernel = cache.element == Element::kInt8
                                ? attend_with<I, Element::kInt8, kCount>
                                : attend_with<I, Element::kFloat16, kCount>;
        kernel(cache, queries, segment, states);
    });
}

// A state whose weights sum to zero has seen nothing.
template <class I>
void merge_state(float* total, const float* next, int width) {
    if (next[width + 1] == 0) return;
    if (total[width + 1] == 0) {
        std::memcpy(total, next, (width + kStateExtra) * sizeof(float));
        return;
    }
    const float top = larger(total[width], next[width]);
    const auto keep = exponential<I>(I::splat(total[width] - top)),
               take = exponential<I>(I::splat(next[width] - top));
    for (int i = 0; i < width; i += I::kRows)
        I::store_float(total + i, I::fma(I::load_float(total + i), keep,
                                         I::mul(I::load_float(next + i), take)));
    float sums[I::kRows];
    I::store_float(
        sums, I::fma(I::splat(total[width + 1]), keep, I::mul(I::splat(next[width + 1]), take)));
    total[width] = top, total[width + 1] = sums[0];
}

template <class I>
constexpr AttentionKernels attention_kernels() {
    return {store_position<I>, attend<I>, merge_state<I>};
}

}  // namespace
}  // namespace anybit
