// The inner loop of calibrated rounding. Each float lane tries its own scale and offset, and no
// multiply is fused, so every instruction set gives the same bits.
#pragma once

#include "api.h"
#include "unroll.h"

namespace anybit {
namespace {

template <class I, bool HasTable>
void round_in_turn(const Audition& a) {
    // The traits have no float comparison; the compiler's own vectors do.
    typedef float Lanes __attribute__((vector_size(4 * I::kRows)));
    constexpr int kVectors = kCandidates / I::kRows;
    constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: a sum with it has no fraction
    const Lanes zero = {};
    const float half = float(1 << (a.bits - 1));
    const Lanes lowest = zero - half, highest = zero + (half - 1);
    Lanes scale[kVectors], offset[kVectors], inverse[kVectors], loss[kVectors] = {};
    Lanes errors[kMaxGroupCols][kVectors];
    std::memcpy(scale, a.scales, sizeof scale);
    std::memcpy(offset, a.offsets, sizeof offset);
    unroll<kVectors>([&](auto v)
                         ANYBIT_LAMBDA { inverse[v] = scale[v] != zero ? 1.0f / scale[v] : zero; });

    for (int col = 0; col < a.cols; ++col) {
        Lanes wanted[kVectors], level[kVectors], scaled[kVectors];
        unroll<kVectors>([&](auto v) ANYBIT_LAMBDA { wanted[v] = zero + a.values[col]; });
        for (int earlier = 0; earlier < col; ++earlier) {
            const float share = a.feedback[col * a.cols + earlier];
            unroll<kVectors>([&](auto v)
                                 ANYBIT_LAMBDA { wanted[v] += errors[earlier][v] * share; });
        }
        unroll<kVectors>([&](auto v) ANYBIT_LAMBDA {
            scaled[v] = (wanted[v] - offset[v]) * inverse[v];
            if constexpr (HasTable) {
                level[v] = zero + a.table[0];
            } else {
                const Lanes raised = scaled[v] > lowest ? scaled[v] : lowest;
                level[v] = ((raised < highest ? raised : highest) + kRounder) - kRounder;
            }
        });
        if constexpr (HasTable)
            for (int entry = 1; entry < 1 << a.bits; ++entry) {
                const Lanes bound = zero + (a.table[entry - 1] + a.table[entry]) / 2;
                const Lanes next = zero + a.table[entry];
                unroll<kVectors>(
                    [&](auto v) ANYBIT_LAMBDA { level[v] = scaled[v] > bound ? next : level[v]; });
            }
        unroll<kVectors>([&](auto v) ANYBIT_LAMBDA {
            const Lanes rounded = level[v] * scale[v] + offset[v], miss = wanted[v] - rounded;
            errors[col][v] = a.values[col] - rounded;
            loss[v] += miss * miss * a.importance[col];
        });
        std::memcpy(a.levels + col * kCandidates, level, sizeof level);
    }
    std::memcpy(a.losses, loss, sizeof loss);
}

template <class I>
void audition(const Audition& a) {
    a.table ? round_in_turn<I, true>(a) : round_in_turn<I, false>(a);
}

}  // namespace
}  // namespace anybit
