// One block's AdamW step, with its moments in bytes. backends/torch_adamw.py explains the codes.
// The loops are plain, for the compiler to vectorize with each instruction set's flags.
#pragma once

#include "api.h"
#include "unroll.h"

namespace anybit {
namespace {

// Compares sizes as integers, which vectorizes, and lets a NaN win.
ANYBIT_INLINE float largest_size(const float* values, int count) {
    int32_t top = 0;
    for (int i = 0; i < count; ++i) top = larger(top, four_bytes(values + i) & 0x7fffffff);
    float size;
    std::memcpy(&size, &top, sizeof size);
    return size;
}

// floor(most * sqrt(share) + dither), or `most` for a NaN.
ANYBIT_INLINE int moment_code(float share, float dither, float most) {
    const float code = __builtin_sqrtf(share) * most + dither;
    return int(code < most ? code : most);
}

template <class I>
void adamw_block(const AdamW& given, int64_t block) {
    const AdamW a = given;
    const int64_t first = block * kMomentBlock;
    const int count = int(smaller<int64_t>(kMomentBlock, a.count - first));
    float* __restrict weights = a.weights + first;
    const float* __restrict gradients = a.gradients + first;
    int8_t* __restrict mean_codes = a.means + first;
    uint8_t* __restrict root_codes = a.roots + first;
    float* scales = a.scales + 2 * block;
    const float mean_unit = scales[0] / (127 * 127), root_unit = scales[1] / (255 * 255);
    float means[kMomentBlock], roots[kMomentBlock];
    for (int i = 0; i < count; ++i) {
        const float g = gradients[i], m = mean_codes[i], r = root_codes[i];
        const float root = r * r * root_unit;
        means[i] = a.beta1 * (m * __builtin_fabsf(m) * mean_unit) + a.gain1 * g;
        roots[i] = __builtin_sqrtf(a.beta2 * (root * root) + a.gain2 * (g * g));
        weights[i] = weights[i] * a.decay - a.rate * (means[i] / (roots[i] + a.epsilon));
    }
    scales[0] = largest_size(means, count), scales[1] = largest_size(roots, count);
    const float mean_inverse = 1 / larger(scales[0], 1e-30f);
    const float root_inverse = 1 / larger(scales[1], 1e-30f);
    for (int i = 0; i < count; ++i) {
        const float turns = float(i) * 0.6180340f + a.phase, dither = turns - float(int(turns));
        const int mean = moment_code(__builtin_fabsf(means[i]) * mean_inverse, dither, 127);
        mean_codes[i] = int8_t(means[i] < 0 ? -mean : mean);
        root_codes[i] = uint8_t(larger(moment_code(roots[i] * root_inverse, dither, 255), 1));
    }
}

}  // namespace
}  // namespace anybit
