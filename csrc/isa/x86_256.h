// What AVX2 and AVX-VNNI share: everything but the dot product.
#pragma once

#ifndef ANYBIT_SIMDE  // the tests supply emulated intrinsics instead
#include <immintrin.h>
#endif

#include "../kernels/all.h"

namespace anybit {
namespace {

struct X86Width256 {
    using V = __m256i;
    using F = __m256;

    static constexpr int kRows = 8;
    static constexpr int kPanelTiles = 1;
    static constexpr int kExactTokens = 6;
    static constexpr bool kTokenPairs = false;
    static constexpr bool kPermutesBytes = false;

    static V load(const void* p) { return _mm256_loadu_si256(static_cast<const V*>(p)); }
    static V load_lane(const void* p) {
        return _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(p)));
    }
    static V load_int8(const uint8_t* p) {
        return _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)));
    }
    static void store(void* p, V v) { _mm256_storeu_si256(static_cast<V*>(p), v); }
    static V splat8(int byte) { return _mm256_set1_epi8(char(byte)); }
    static V splat32(int32_t word) { return _mm256_set1_epi32(word); }

    static V bit_and(V a, V b) { return _mm256_and_si256(a, b); }
    static V bit_or(V a, V b) { return _mm256_or_si256(a, b); }
    static V bit_xor(V a, V b) { return _mm256_xor_si256(a, b); }
    template <int N>
    static V shift_left(V v) {
        return _mm256_slli_epi32(v, N);
    }
    template <int N>
    static V shift_right(V v) {
        return _mm256_srli_epi32(v, N);
    }
    static V sub8(V a, V b) { return _mm256_sub_epi8(a, b); }
    static V greater8(V a, V b) { return _mm256_cmpgt_epi8(a, b); }
    static V lookup(V table, V indices) { return _mm256_shuffle_epi8(table, indices); }
    template <int Bit>
    static V select(V bits, V clear, V set) {
        return _mm256_blendv_epi8(clear, set, shift_left<7 - Bit>(bits));
    }
    // A shuffle gives zero where an index's top bit is set. On Intel, a blend costs two or three.
    template <int Bit, int Ones>
    static V invert_unless(V bits, V values) {
        return bit_xor(values, lookup(splat8(Ones), shift_left<7 - Bit>(bits)));
    }
    template <int N>
    static V signed_byte(V v) {
        return _mm256_srai_epi32(N == 3 ? v : shift_left<24 - 8 * N>(v), 24);
    }

    static V zip32_low(V a, V b) { return _mm256_unpacklo_epi32(a, b); }
    static V zip32_high(V a, V b) { return _mm256_unpackhi_epi32(a, b); }
    static V zip64_low(V a, V b) { return _mm256_unpacklo_epi64(a, b); }
    static V zip64_high(V a, V b) { return _mm256_unpackhi_epi64(a, b); }

    static F splat(float value) { return _mm256_set1_ps(value); }
    static F load_float(const float* p) { return _mm256_loadu_ps(p); }
    static F load_float16(const uint8_t* p) {
        return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
    }
    static F load_bfloat16(const uint8_t* p) {
        return as_float(shift_left<16>(
            _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))));
    }
    static void store_float16(uint8_t* p, F v) {
        _mm_storeu_si128(reinterpret_cast<__m128i*>(p),
                         _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
    }
    static void store_float(float* p, F v) { _mm256_storeu_ps(p, v); }
    static void store_int8(int8_t* p, F v) {
        const V words = _mm256_cvtps_epi32(v);
        const __m128i halves =
            _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packs_epi16(halves, halves));
    }
    static F to_float(V v) { return _mm256_cvtepi32_ps(v); }
    static V as_bits(F v) { return _mm256_castps_si256(v); }
    static F as_float(V v) { return _mm256_castsi256_ps(v); }
    static V to_bytes(const F* v) {
        static constexpr int8_t kTranspose[] = {0, 4, 8,  12, 1, 5, 9,  13,
                                                2, 6, 10, 14, 3, 7, 11, 15};
        const V low = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
        const V high = _mm256_packs_epi32(_mm256_cvtps_epi32(v[2]), _mm256_cvtps_epi32(v[3]));
        return lookup(_mm256_packs_epi16(low, high), load_lane(kTranspose));
    }
    static F lookup_float(const float* table, V indices) {
        return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load_float(table), indices),
                                _mm256_permutevar8x32_ps(load_float(table + 8), indices),
                                as_float(shift_left<28>(indices)));
    }

    static F add(F a, F b) { return _mm256_add_ps(a, b); }
    static F sub(F a, F b) { return _mm256_sub_ps(a, b); }
    static F mul(F a, F b) { return _mm256_mul_ps(a, b); }
    static F div(F a, F b) { return _mm256_div_ps(a, b); }
    static F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
    static F min(F a, F b) { return _mm256_min_ps(a, b); }
    static F max(F a, F b) { return _mm256_max_ps(a, b); }
    static F abs(F v) { return _mm256_andnot_ps(splat(-0.0f), v); }
    template <int Distance>
    static F swap_lanes(F v) {
        if constexpr (Distance == 4) return _mm256_permute2f128_ps(v, v, 1);
        return _mm256_permute_ps(v, Distance == 1 ? 0xb1 : 0x4e);
    }
    static void fold_add(F v, float* four) {
        _mm_storeu_ps(four, _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1)));
    }
    static void fold_max(F v, float* four) {
        _mm_storeu_ps(four, _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1)));
    }
};

}  // namespace
}  // namespace anybit
