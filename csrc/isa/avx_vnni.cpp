// AVX2 with the 256-bit `vpdpbusd`: Intel's Alder Lake and later.
#include "x86_256.h"

namespace anybit {
namespace {

struct AvxVnni : X86Width256 {
    static constexpr int kInt8Tokens = 6;  // twelve sums hide the latency of `vpdpbusd`
    static constexpr int kFewTokens = 8;
    static constexpr bool kNarrowSums = false;
    static constexpr bool kSignedWide = false;

    template <bool Wide>
    static V dot(V sums, V weights, V x) {
        return _mm256_dpbusd_avx_epi32(sums, weights, x);
    }
    template <bool Wide>
    static V product(V weights, V x) {
        return dot<Wide>(splat32(0), weights, x);
    }
    template <bool Wide>
    static V add_sums(V a, V b) {
        return _mm256_add_epi32(a, b);
    }
    template <bool Wide, int Step>
    static V dot_step(V sums, V weights, const int8_t* x) {
        return dot<Wide>(sums, weights, splat32(four_bytes(x + 4 * Step)));
    }
    template <bool Wide>
    static V widen(V sums) {
        return sums;
    }
};

}  // namespace

extern const Kernels avx_vnni_kernels = kernels_for<AvxVnni>();

}  // namespace anybit
