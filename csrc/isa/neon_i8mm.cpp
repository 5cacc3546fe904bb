// Armv8.6's `smmla`, which multiplies two rows by two tokens over eight columns.
#include "neon.h"

namespace anybit {
namespace {

struct NeonI8mm : Neon {
    static constexpr bool kTokenPairs = true;

    // Regroups a block's steps, so that 2s holds eight columns of rows 0 and 1, and 2s + 1 the
    // same columns of rows 2 and 3.
    static void pair_rows(V* steps) {
        for (int s = 0; s < kSteps; s += 2) {
            const V first = steps[s], second = steps[s + 1];
            steps[s] = zip32_low(first, second);
            steps[s + 1] = zip32_high(first, second);
        }
    }

    // An odd last token is paired with itself.
    template <int Vectors, int Tokens>
    static void multiply_pairs(const V (*steps)[kSteps], const ActivationBlock* x,
                               V (&sums)[Tokens][Vectors]) {
        unroll<(Tokens + 1) / 2>([&](auto pair) ANYBIT_LAMBDA {
            constexpr int kFirst = 2 * pair, kSecond = kFirst + 1 < Tokens ? kFirst + 1 : kFirst;
            const V unbias = zip64_low(splat32(x[kFirst].unbias), splat32(x[kSecond].unbias));
            int8x16_t columns[kSteps / 2];
            unroll<kSteps / 2>([&](auto s) ANYBIT_LAMBDA {
                columns[s] = vcombine_s8(vld1_s8(x[kFirst].values + 8 * s),
                                         vld1_s8(x[kSecond].values + 8 * s));
            });
            unroll<Vectors>([&](auto v) ANYBIT_LAMBDA {
                V upper = unbias, lower = unbias;
                unroll<kSteps / 2>([&](auto s) ANYBIT_LAMBDA {
                    upper = vmmlaq_s32(upper, columns[s], bytes(steps[v][2 * s]));
                    lower = vmmlaq_s32(lower, columns[s], bytes(steps[v][2 * s + 1]));
                });
                sums[kFirst][v] = zip64_low(upper, lower);
                sums[kSecond][v] = zip64_high(upper, lower);
            });
        });
    }
};

}  // namespace

extern const Kernels neon_i8mm_kernels = kernels_for<NeonI8mm>();

}  // namespace anybit
