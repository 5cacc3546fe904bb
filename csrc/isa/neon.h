// AArch64 NEON with `sdot`, which the i8mm kernels build on.
#pragma once

#include <arm_neon.h>

#include "../kernels/all.h"

namespace anybit {
namespace {

struct Neon {
    using V = int32x4_t;
    using F = float32x4_t;

    static constexpr int kRows = 4;
    static constexpr int kPanelTiles = 1;
    static constexpr int kInt8Tokens = 4;
    static constexpr int kExactTokens = 4;
    static constexpr int kFewTokens = 8;
    static constexpr bool kNarrowSums = false;
    static constexpr bool kSignedWide = true;
    static constexpr bool kTokenPairs = false;
    static constexpr bool kPermutesBytes = false;

    static int8x16_t bytes(V v) { return vreinterpretq_s8_s32(v); }
    static V words(int8x16_t v) { return vreinterpretq_s32_s8(v); }

    static V load(const void* p) { return words(vld1q_s8(static_cast<const int8_t*>(p))); }
    static V load_lane(const void* p) { return load(p); }
    static V load_int8(const uint8_t* p) {
        return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four_bytes(p))))));
    }
    static void store(void* p, V v) { vst1q_s8(static_cast<int8_t*>(p), bytes(v)); }
    static V splat8(int byte) { return words(vdupq_n_s8(int8_t(byte))); }
    static V splat32(int32_t word) { return vdupq_n_s32(word); }

    static V bit_and(V a, V b) { return vandq_s32(a, b); }
    static V bit_or(V a, V b) { return vorrq_s32(a, b); }
    static V bit_xor(V a, V b) { return veorq_s32(a, b); }
    template <int N>
    static V shift_left(V v) {
        return vreinterpretq_s32_u32(vshlq_n_u32(vreinterpretq_u32_s32(v), N));
    }
    template <int N>
    static V shift_right(V v) {
        return vreinterpretq_s32_u32(vshrq_n_u32(vreinterpretq_u32_s32(v), N));
    }
    static V sub8(V a, V b) {
        return vreinterpretq_s32_u8(vsubq_u8(vreinterpretq_u8_s32(a), vreinterpretq_u8_s32(b)));
    }
    static V greater8(V a, V b) { return vreinterpretq_s32_u8(vcgtq_s8(bytes(a), bytes(b))); }
    static V lookup(V table, V indices) {
        return words(vqtbl1q_s8(bytes(table), vreinterpretq_u8_s32(indices)));
    }
    template <int Bit>
    static V select(V bits, V clear, V set) {
        return words(
            vbslq_s8(vtstq_s8(bytes(bits), bytes(splat8(1 << Bit))), bytes(set), bytes(clear)));
    }
    template <int Bit, int Ones>
    static V invert_unless(V bits, V values) {
        return select<Bit>(bits, bit_xor(values, splat8(Ones)), values);
    }
    template <int N>
    static V signed_byte(V v) {
        return vshrq_n_s32(shift_left<24 - 8 * N>(v), 24);
    }

    static V zip32_low(V a, V b) { return vzip1q_s32(a, b); }
    static V zip32_high(V a, V b) { return vzip2q_s32(a, b); }
    static V zip64_low(V a, V b) {
        return vreinterpretq_s32_s64(
            vzip1q_s64(vreinterpretq_s64_s32(a), vreinterpretq_s64_s32(b)));
    }
    static V zip64_high(V a, V b) {
        return vreinterpretq_s32_s64(
            vzip2q_s64(vreinterpretq_s64_s32(a), vreinterpretq_s64_s32(b)));
    }

    template <bool Wide>
    static V dot(V sums, V weights, V x) {
        return vdotq_s32(sums, bytes(weights), bytes(x));
    }
    template <bool Wide>
    static V product(V weights, V x) {
        return dot<Wide>(splat32(0), weights, x);
    }
    template <bool Wide>
    static V add_sums(V a, V b) {
        return vaddq_s32(a, b);
    }
    template <bool Wide, int Step>
    static V dot_step(V sums, V weights, const int8_t* x) {
        return vdotq_laneq_s32(sums, bytes(weights), vld1q_s8(x + Step / 4 * 16), Step % 4);
    }
    template <bool Wide>
    static V widen(V sums) {
        return sums;
    }

    static F splat(float value) { return vdupq_n_f32(value); }
    static F load_float(const float* p) { return vld1q_f32(p); }
    static F load_float16(const uint8_t* p) {
        return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p)));
    }
    static F load_bfloat16(const uint8_t* p) {
        return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(p)), 16));
    }
    static void store_float16(uint8_t* p, F v) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32(v))); }
    static void store_float(float* p, F v) { vst1q_f32(p, v); }
    static void store_int8(int8_t* p, F v) {
        const int16x4_t halves = vmovn_s32(vcvtnq_s32_f32(v));
        const int32_t four =
            vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
        std::memcpy(p, &four, sizeof four);
    }
    static F to_float(V v) { return vcvtq_f32_s32(v); }
    static V as_bits(F v) { return vreinterpretq_s32_f32(v); }
    static F as_float(V v) { return vreinterpretq_f32_s32(v); }
    static V to_bytes(const F* v) {
        const V low = vsliq_n_s32(vcvtnq_s32_f32(v[0]), vcvtnq_s32_f32(v[1]), 8);
        const V high = vsliq_n_s32(vcvtnq_s32_f32(v[2]), vcvtnq_s32_f32(v[3]), 8);
        return vsliq_n_s32(low, high, 16);
    }
    static F lookup_float(const float* table, V indices) {
        // Entry i is bytes 4i to 4i + 3 of the table.
        const V places = vmlaq_n_s32(splat32(0x03020100), indices, 0x04040404);
        const uint8x16x4_t entries = vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table));
        return vreinterpretq_f32_u8(vqtbl4q_u8(entries, vreinterpretq_u8_s32(places)));
    }

    static F add(F a, F b) { return vaddq_f32(a, b); }
    static F sub(F a, F b) { return vsubq_f32(a, b); }
    static F mul(F a, F b) { return vmulq_f32(a, b); }
    static F div(F a, F b) { return vdivq_f32(a, b); }
    static F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
    static F min(F a, F b) { return vminq_f32(a, b); }
    static F max(F a, F b) { return vmaxq_f32(a, b); }
    static F abs(F v) { return vabsq_f32(v); }
    template <int Distance>
    static F swap_lanes(F v) {
        return Distance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2);
    }
    static void fold_add(F v, float* four) { store_float(four, v); }
    static void fold_max(F v, float* four) { store_float(four, v); }
};

}  // namespace
}  // namespace anybit
