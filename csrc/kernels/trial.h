// The inner loop of the fit. Each float lane works on its own block, so nothing is summed across
// lanes, and no multiply is fused: every instruction set gives the same bits.
#pragma once

#include "tile.h"

namespace anybit {
namespace {

template <class I, bool HasTable>
void round_blocks(const Trial& trial) {
    using V = typename I::V;
    using F = typename I::F;
    // Entries are integers, so floor(2v) > entry[j] + entry[j + 1] - 1 says exactly that v is
    // nearer to the upper one, and the search can run on bytes.
    int8_t bounds[kTableEntries] = {};
    if constexpr (HasTable)
        for (int j = 0; j + 1 < 1 << trial.bits; ++j)
            bounds[j] = int8_t(trial.table[j] + trial.table[j + 1] - 1);
    const V table = I::load_lane(HasTable ? trial.table : bounds),
            boundaries = I::load_lane(bounds);
    const int half = 1 << (trial.bits - 1), limit = HasTable ? 128 : half;
    const F lowest = I::splat(float(-limit)), highest = I::splat(float(limit - 1));

    for (int64_t block = 0; block < trial.blocks; block += I::kRows) {
        const int64_t lane = block % kTileRows, strip = (block - lane) * kBlockCols;
        const float* x = trial.x + strip + lane;
        const float* importance = trial.importance + strip + lane;
        const F inverse =
            I::mul(I::load_float(trial.inverse_scales + block), I::splat(HasTable ? 2 : 1));
        const F shift = I::add(I::mul(I::load_float(trial.offsets + block), inverse),
                               I::splat(HasTable ? 0.5f : 0));
        F sum_q = I::splat(0), sum_qq = sum_q, sum_xq = sum_q;
        for (int step = 0; step < kSteps; ++step, x += 4 * kTileRows, importance += 4 * kTileRows) {
            F scaled[4];
            unroll<4>([&](auto k) ANYBIT_LAMBDA {
                const F v = I::sub(I::mul(I::load_float(x + k * kTileRows), inverse), shift);
                scaled[k] = I::min(I::max(v, lowest), highest);
            });
            V values = I::to_bytes(scaled), codes;
            if constexpr (HasTable) {
                codes = I::splat8(0);
                for (int bit = half; bit; bit >>= 1) {
                    const V bound = I::lookup(boundaries, I::bit_or(codes, I::splat8(bit - 1)));
                    codes =
                        I::bit_or(codes, I::bit_and(I::greater8(values, bound), I::splat8(bit)));
                }
                values = I::lookup(table, codes);
            } else {
                codes = I::sub8(values, I::splat8(-half));
            }
            if (trial.codes) I::store(trial.codes + strip + 4 * (step * kTileRows + lane), codes);
            unroll<4>([&](auto k) ANYBIT_LAMBDA {
                constexpr int kByte = k;
                const F q = I::to_float(I::template signed_byte<kByte>(values));
                const F weighted = I::mul(q, I::load_float(importance + k * kTileRows));
                sum_q = I::add(sum_q, weighted);
                sum_qq = I::add(sum_qq, I::mul(weighted, q));
                sum_xq = I::add(sum_xq, I::mul(weighted, I::load_float(x + k * kTileRows)));
            });
        }
        I::store_float(trial.sum_q + block, sum_q);
        I::store_float(trial.sum_qq + block, sum_qq);
        I::store_float(trial.sum_xq + block, sum_xq);
    }
}

template <class I>
void run_trial(const Trial& trial) {
    trial.table ? round_blocks<I, true>(trial) : round_blocks<I, false>(trial);
}

}  // namespace
}  // namespace anybit
