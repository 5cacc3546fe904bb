// AVX2 with FMA and F16C.
#include "x86_256.h"

namespace anybit {
namespace {

struct Avx2 : X86Width256 {
    static constexpr int kInt8Tokens = 6;
    static constexpr int kFewTokens = 8;
    static constexpr bool kNarrowSums = true;
    static constexpr bool kSignedWide = true;

    // `maddubs` saturates at 2 * 128 * 127 and a little, so full bytes cannot go in biased: their
    // sign moves to the activations, and each product is widened at once.
    template <bool Wide>
    static V product(V weights, V x) {
        if constexpr (Wide)
            return widen<false>(
                _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights)));
        return _mm256_maddubs_epi16(weights, x);
    }
    template <bool Wide>
    static V add_sums(V a, V b) {
        return Wide ? _mm256_add_epi32(a, b) : _mm256_add_epi16(a, b);
    }
    template <bool Wide>
    static V dot(V sums, V weights, V x) {
        return pinned(add_sums<Wide>(sums, product<Wide>(weights, x)));
    }
    template <bool Wide, int Step>
    static V dot_step(V sums, V weights, const int8_t* x) {
        return dot<Wide>(sums, weights, splat32(four_bytes(x + 4 * Step)));
    }
    template <bool Wide>
    static V widen(V sums) {
        return Wide ? sums : _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
    }

    // Whole-number scales, twice in 16 bits, in the place of `widen`'s ones.
    static F narrow_scales(F scales) {
        const V words = _mm256_cvtps_epi32(scales);
        return as_float(_mm256_blend_epi16(words, shift_left<16>(words), 0xaa));
    }
    static F widen_scaled(V sums, F scales) {
        return to_float(_mm256_madd_epi16(sums, _mm256_castps_si256(scales)));
    }
};

}  // namespace

extern const Kernels avx2_kernels = kernels_for<Avx2>();

}  // namespace anybit
