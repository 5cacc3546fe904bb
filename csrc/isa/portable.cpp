// For any CPU, in the compiler's generic vectors, which become SSE2 on x86 and NEON on Arm. It is
// also the definition of the traits: the other files in this folder do the same with intrinsics.
#include "../half.h"
#include "../kernels/all.h"

namespace anybit {
namespace {

using I8 = int8_t __attribute__((vector_size(16)));
using U8 = uint8_t __attribute__((vector_size(16)));
using I16 = int16_t __attribute__((vector_size(16)));
using U16 = uint16_t __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));

struct Portable {
    using V = uint32_t __attribute__((vector_size(16)));  // one register of integers
    using F = float __attribute__((vector_size(16)));

    static constexpr int kRows = 4;        // 32-bit elements in a register
    static constexpr int kPanelTiles = 1;  // the register tile for many tokens: its rows,
    static constexpr int kInt8Tokens = 2;  // and its tokens
    static constexpr int kExactTokens = 2;
    static constexpr int kFewTokens = 8;        // past this, expanding a panel pays
    static constexpr bool kNarrowSums = true;   // `dot` adds in 16 bits; see activations.h
    static constexpr bool kSignedWide = true;   // `dot` takes 8-bit weights signed, not biased
    static constexpr bool kTokenPairs = false;  // multiplies two tokens at once; see neon_i8mm.cpp
    static constexpr bool kPermutesBytes = false;  // has `permute`; see avx512_vnni.cpp

    static V load(const void* p) {
        V v;
        std::memcpy(&v, p, sizeof v);
        return v;
    }
    // The same 16 bytes in every 128-bit lane.
    static V load_lane(const void* p) { return load(p); }
    // kRows signed bytes, widened.
    static V load_int8(const uint8_t* p) {
        return V(I32{int8_t(p[0]), int8_t(p[1]), int8_t(p[2]), int8_t(p[3])});
    }
    static void store(void* p, V v) { std::memcpy(p, &v, sizeof v); }
    static V splat8(int byte) { return V(U8{} + uint8_t(byte)); }
    static V splat32(int32_t word) { return V(I32{} + word); }

    static V bit_and(V a, V b) { return a & b; }
    static V bit_or(V a, V b) { return a | b; }
    static V bit_xor(V a, V b) { return a ^ b; }
    template <int N>
    static V shift_left(V v) {
        return v << N;
    }
    template <int N>
    static V shift_right(V v) {
        return v >> N;
    }
    static V sub8(V a, V b) { return V(U8(a) - U8(b)); }
    // All ones in each byte where a > b, signed.
    static V greater8(V a, V b) { return V(I8(a) > I8(b)); }
    // Each byte, below 16, indexes its own lane of the table.
    static ANYBIT_NOINLINE V lookup(V table, V indices) {
        uint8_t entries[16];
        store(entries, table);
        const auto four = [&](uint32_t at) {
            return entries[at & 15] | entries[at >> 8 & 15] << 8 | entries[at >> 16 & 15] << 16 |
                   uint32_t{entries[at >> 24]} << 24;
        };
        return V{four(indices[0]), four(indices[1]), four(indices[2]), four(indices[3])};
    }
    // Each byte from `set` where that bit of the same byte of `bits` is set, or else from `clear`.
    template <int Bit>
    static V select(V bits, V clear, V set) {
        return clear ^ ((clear ^ set) & V(I8(bits << (7 - Bit)) < 0));
    }
    // XORs with Ones each byte for which that bit is clear. No byte exceeds Ones.
    template <int Bit, int Ones>
    static V invert_unless(V bits, V values) {
        return values ^ select<Bit>(bits, splat8(Ones), V{});
    }
    // Byte N of each 32-bit element, sign-extended.
    template <int N>
    static V signed_byte(V v) {
        return V(I32(v << (24 - 8 * N)) >> 24);
    }

    // These interleave within each 128-bit lane.
    static V zip32_low(V a, V b) { return V{a[0], b[0], a[1], b[1]}; }
    static V zip32_high(V a, V b) { return V{a[2], b[2], a[3], b[3]}; }
    static V zip64_low(V a, V b) { return V{a[0], a[1], b[0], b[1]}; }
    static V zip64_high(V a, V b) { return V{a[2], a[3], b[2], b[3]}; }

    // Each 32-bit element sums the products of its four weights and activations. Weights are in
    // 0..127 unless Wide. `widen` turns the running sums into int32.
    template <bool Wide>
    static V product(V weights, V x) {
        const auto even = [](V v) { return I16(U16(v) << 8) >> 8; };
        const V pairs = V(even(weights) * even(x) + (I16(weights) >> 8) * (I16(x) >> 8));
        return Wide ? widen<false>(pairs) : pairs;
    }
    template <bool Wide>
    static V add_sums(V a, V b) {
        return Wide ? a + b : V(U16(a) + U16(b));
    }
    template <bool Wide>
    static V dot(V sums, V weights, V x) {
        return pinned(add_sums<Wide>(sums, product<Wide>(weights, x)));
    }
    // `dot` with activations 4 * Step to 4 * Step + 3 in every element.
    template <bool Wide, int Step>
    static V dot_step(V sums, V weights, const int8_t* x) {
        return dot<Wide>(sums, weights, splat32(four_bytes(x + 4 * Step)));
    }
    template <bool Wide>
    static V widen(V sums) {
        return Wide ? sums : V((I32(sums << 16) >> 16) + (I32(sums) >> 16));
    }
    // With narrow sums only: widens and multiplies by whole-number scales, prepared beforehand.
    static F narrow_scales(F scales) { return scales; }
    static F widen_scaled(V sums, F scales) { return to_float(widen<false>(sums)) * scales; }

    static F splat(float value) { return F{value, value, value, value}; }
    static F load_float(const float* p) { return F(load(p)); }
    static F load_float16(const uint8_t* p) {
        return F{read_float16(p), read_float16(p + 2), read_float16(p + 4), read_float16(p + 6)};
    }
    static F load_bfloat16(const uint8_t* p) {
        const auto one = [&](int i) { return uint32_t(p[2 * i] | p[2 * i + 1] << 8) << 16; };
        return F(V{one(0), one(1), one(2), one(3)});
    }
    // Takes values within fp16's range.
    static void store_float16(uint8_t* p, F v) {
        for (int i = 0; i < kRows; ++i) write_float16(p + 2 * i, v[i]);
    }
    static void store_float(float* p, F v) { store(p, V(v)); }
    // Takes whole numbers in -128..127.
    static void store_int8(int8_t* p, F v) {
        for (int i = 0; i < kRows; ++i) p[i] = int8_t(v[i]);
    }
    static F to_float(V v) { return __builtin_convertvector(I32(v), F); }
    static V as_bits(F v) { return V(v); }
    static F as_float(V v) { return F(v); }
    // Rounds four vectors in -128..127 to even; vector k becomes byte k of each element.
    static V to_bytes(const F* v) {
        V out{};
        for (int k = 0; k < 4; ++k)
            out |= (V(__builtin_convertvector(round_nearest<Portable>(v[k]), I32)) & 0xff) << 8 * k;
        return out;
    }
    static F lookup_float(const float* table, V at) {
        return F{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
    }

    static F add(F a, F b) { return a + b; }
    static F sub(F a, F b) { return a - b; }
    static F mul(F a, F b) { return a * b; }
    static F div(F a, F b) { return a / b; }
    static F fma(F a, F b, F c) { return a * b + c; }
    static F min(F a, F b) { return b < a ? b : a; }
    static F max(F a, F b) { return a < b ? b : a; }
    static F abs(F v) { return F(V(v) & 0x7fffffff); }
    // Element i takes element i ^ Distance.
    template <int Distance>
    static F swap_lanes(F v) {
        return F{v[0 ^ Distance], v[1 ^ Distance], v[2 ^ Distance], v[3 ^ Distance]};
    }
    // These combine a register's 128-bit lanes into four floats.
    static void fold_add(F v, float* four) { store_float(four, v); }
    static void fold_max(F v, float* four) { store_float(four, v); }
};

}  // namespace

extern const Kernels portable_kernels = kernels_for<Portable>();

}  // namespace anybit
