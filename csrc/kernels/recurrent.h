// The short convolution, the gated delta rule and Mamba-2's scan. Prompts and decoding share one
// arithmetic, a token at a time, so no result depends on where chunks begin.
#pragma once

#include "elementwise.h"
#include "recurrent_api.h"
#include "unroll.h"

namespace anybit {
namespace {

template <class I>
void convolve(const Taps& taps, float* out, int64_t channels) {
    constexpr int kVectors = 4, kWidth = kVectors * I::kRows;
    const auto silu = [](auto x) ANYBIT_LAMBDA { return times_sigmoid<I>(x, x); };
    int64_t at = 0;
    for (; at + kWidth <= channels; at += kWidth) {
        typename I::F sums[kVectors];
        unroll<kVectors>(
            [&](int i) ANYBIT_LAMBDA { sums[i] = I::load_float(taps.bias + at + i * I::kRows); });
        for (int tap = 0; tap < taps.count; ++tap) {
            const float *x = taps.inputs[tap] + at,
                        *w = taps.weights + tap * taps.weight_stride + at;
            unroll<kVectors>([&](int i) ANYBIT_LAMBDA {
                sums[i] = I::fma(I::load_float(w + i * I::kRows), I::load_float(x + i * I::kRows),
                                 sums[i]);
            });
        }
        if (taps.silu) unroll<kVectors>([&](int i) ANYBIT_LAMBDA { sums[i] = silu(sums[i]); });
        unroll<kVectors>([&](int i)
                             ANYBIT_LAMBDA { I::store_float(out + at + i * I::kRows, sums[i]); });
    }
    const int64_t rest = at;
    for (; at < channels; ++at) {
        out[at] = taps.bias[at];
        for (int tap = 0; tap < taps.count; ++tap)
            out[at] += taps.weights[tap * taps.weight_stride + at] * taps.inputs[tap][at];
    }
    if (taps.silu) map_floats<I>(out + rest, nullptr, out + rest, channels - rest, silu);
}

template <class I>
class StripScanner {
    using F = typename I::F;
    static constexpr int kVectors = kStripColumns / I::kRows;
    // Neighbouring rows add to different sums where a row has too few to hide their latency.
    static constexpr int kChains = kVectors < 4 ? 2 : 1;
    static constexpr float kLeastScale = 0x1p-32f;
    static constexpr int kTokensAhead = 3;

    struct Row {
        F at[kVectors];
    };

    // Sums of the strip's rows, each times one weight.
    struct Sums {
        F chains[kChains][kVectors];

        ANYBIT_INLINE Sums() {
            unroll<kChains * kVectors>(
                [&](int i) ANYBIT_LAMBDA { chains[i / kVectors][i % kVectors] = I::splat(0); });
        }
        ANYBIT_INLINE void add(int chain, int i, F x, F weight) {
            chains[chain][i] = I::fma(x, weight, chains[chain][i]);
        }
        ANYBIT_INLINE Row total() const {
            Row row;
            unroll<kVectors>([&](int i) ANYBIT_LAMBDA {
                row.at[i] =
                    kChains == 1 ? chains[0][i] : I::add(chains[0][i], chains[kChains - 1][i]);
            });
            return row;
        }
    };

    // What a token multiplies by.
    struct Factors {
        float decay, rate, key, query;
    };

  public:
    template <bool IsDeltaRule>
    static void run(const StripScan& scan) {
        const int key_dim = scan.key_dim;
        const int64_t scale_at = int64_t{key_dim} * kStripColumns;
        const float* from =
            scan.source < 0 ? scan.work : scan.slots + scan.source * scan.slot_stride;
        if (scan.source < 0)
            std::memset(scan.work, 0, scale_at * sizeof(float)), scan.work[scale_at] = 1;
        // Most often this thread's next task is the next strip.
        const uintptr_t next_strip =
            scan.source < 0 ? 0 : reinterpret_cast<uintptr_t>(from + strip_floats(key_dim));

        float scale = from[scale_at];
        Row recalled = IsDeltaRule ? recall(from, scan.keys.data, key_dim) : Row{};
        Factors next = factors_of<IsDeltaRule>(scan, 0);
        for (int64_t token = 0; token < scan.tokens; ++token) {
            const bool is_last = token + 1 == scan.tokens;
            const Factors own = next;
            if (!is_last) next = factors_of<IsDeltaRule>(scan, token + 1);
            if (token + kTokensAhead < scan.tokens) prefetch_token(scan, token + kTokensAhead);

            const float decayed = scale * own.decay;
            const bool rescales = decayed < kLeastScale || decayed > 1;
            scale = rescales ? 1 : decayed;
            const Row value = load(row_of(scan.values, token), scan.columns);
            Row change;
            unroll<kVectors>([&](int i) ANYBIT_LAMBDA {
                const F error =
                    IsDeltaRule ? I::fma(recalled.at[i], I::splat(-decayed * own.key), value.at[i])
                                : value.at[i];
                change.at[i] = I::mul(error, I::splat(own.rate * own.key / scale));
            });

            const int32_t save = scan.saves[token];
            float* to = save < 0 ? scan.work : scan.slots + save * scan.slot_stride;
            const float *key = row_of(scan.keys, token), *query = row_of(scan.queries, token);
            const float* next_key = is_last ? key : row_of(scan.keys, token + 1);
            Row y;
            specialize<0, 1, 2, 3>(rescales + 2 * is_last, [&](auto kind) ANYBIT_LAMBDA {
                constexpr bool kRescales = kind % 2, kIsLast = kind / 2;
                Sums read, next_read;
                for_each_row(key_dim, [&](int64_t row, int chain) ANYBIT_LAMBDA {
                    const int64_t first = row * kStripColumns;
                    const F k = I::splat(key[row]), q = I::splat(query[row]);
                    const F next_k = I::splat(next_key[row]);
                    if (kIsLast && next_strip)
                        prefetch_floats(next_strip + 4 * first, kStripColumns);
                    unroll<kVectors>([&](int i) ANYBIT_LAMBDA {
                        F x = I::load_float(from + first + i * I::kRows);
                        if (kRescales) x = I::mul(x, I::splat(decayed));
                        x = I::fma(change.at[i], k, x);
                        I::store_float(to + first + i * I::kRows, x);
                        read.add(chain, i, x, q);
                        if (IsDeltaRule && !kIsLast) next_read.add(chain, i, x, next_k);
                    });
                });
                y = read.total(), recalled = next_read.total();
            });
            to[scale_at] = scale, from = to;

            unroll<kVectors>([&](int i) ANYBIT_LAMBDA {
                y.at[i] = I::mul(y.at[i], I::splat(scale * own.query));
                if (!IsDeltaRule) y.at[i] = I::fma(value.at[i], I::splat(scan.skip), y.at[i]);
            });
            store(y, row_of(scan.out, token), scan.columns);
        }
    }

  private:
    static ANYBIT_INLINE float* row_of(const TokenRows& rows, int64_t token) {
        return rows.data + token * rows.stride;
    }

    template <class Body>
    static ANYBIT_INLINE void for_each_row(int rows, Body&& body) {
        int64_t row = 0;
        for (; row + kChains <= rows; row += kChains)
            unroll<kChains>([&](int chain) ANYBIT_LAMBDA { body(row + chain, chain); });
        if (kChains > 1 && row < rows) body(row, 0);
    }

    // For a chunk's first token. The others' come from the pass before, in the same order.
    static ANYBIT_INLINE Row recall(const float* strip, const float* key, int key_dim) {
        Sums sums;
        for_each_row(key_dim, [&](int64_t row, int chain) ANYBIT_LAMBDA {
            unroll<kVectors>([&](int i) ANYBIT_LAMBDA {
                sums.add(chain, i, I::load_float(strip + row * kStripColumns + i * I::kRows),
                         I::splat(key[row]));
            });
        });
        return sums.total();
    }

    static ANYBIT_INLINE float inverse_length(const float* x, int count) {
        F squares = I::splat(0);
        int at = 0;
        for (; at + I::kRows <= count; at += I::kRows)
            squares = I::fma(I::load_float(x + at), I::load_float(x + at), squares);
        float four[4];
        I::fold_add(squares, four);
        float sum = (four[0] + four[2]) + (four[1] + four[3]);
        for (; at < count; ++at) sum += x[at] * x[at];
        return 1 / __builtin_sqrtf(sum + 1e-6f);
    }

    template <bool IsDeltaRule>
    static ANYBIT_INLINE Factors factors_of(const StripScan& scan, int64_t token) {
        float decays[I::kRows];
        const float log_decay = *row_of(scan.log_decays, token) * scan.decay_factor;
        I::store_float(decays, exponential<I>(I::splat(log_decay)));
        const float rate = *row_of(scan.rates, token);
        if (!IsDeltaRule) return {decays[0], rate, 1, 1};
        return {decays[0], rate, inverse_length(row_of(scan.keys, token), scan.key_dim),
                inverse_length(row_of(scan.queries, token), scan.key_dim) /
                    __builtin_sqrtf(float(scan.key_dim))};
    }

    static ANYBIT_INLINE void prefetch_floats(uintptr_t address, int count) {
        for (int at = 0; at < count; at += 16) prefetch(address + 4 * at);
    }

    // Tokens' rows are pages apart, and the hardware's prefetchers stay within a page.
    static ANYBIT_INLINE void prefetch_token(const StripScan& scan, int64_t token) {
        const auto fetch = [&](const TokenRows& rows, int count) ANYBIT_LAMBDA {
            prefetch_floats(reinterpret_cast<uintptr_t>(row_of(rows, token)), count);
        };
        fetch(scan.keys, scan.key_dim), fetch(scan.queries, scan.key_dim);
        fetch(scan.values, kStripColumns), fetch(scan.out, kStripColumns);
    }

    static ANYBIT_INLINE Row load(const float* x, int columns) {
        float padded[kStripColumns];
        if (columns < kStripColumns) {
            for (int i = 0; i < kStripColumns; ++i) padded[i] = i < columns ? x[i] : 0;
            x = padded;
        }
        Row row;
        unroll<kVectors>([&](int i) ANYBIT_LAMBDA { row.at[i] = I::load_float(x + i * I::kRows); });
        return row;
    }

    static ANYBIT_INLINE void store(const Row& row, float* out, int columns) {
        float padded[kStripColumns];
        float* to = columns < kStripColumns ? padded : out;
        unroll<kVectors>([&](int i)
                             ANYBIT_LAMBDA { I::store_float(to + i * I::kRows, row.at[i]); });
        if (to != out) std::memcpy(out, padded, columns * sizeof(float));
    }
};

template <class I>
void scan_strip(const StripScan& scan) {
    if (scan.is_delta_rule) return StripScanner<I>::template run<true>(scan);
    StripScanner<I>::template run<false>(scan);
}

template <class I>
constexpr RecurrentKernels recurrent_kernels() {
    return {convolve<I>, scan_strip<I>};
}

}  // namespace
}  // namespace anybit
