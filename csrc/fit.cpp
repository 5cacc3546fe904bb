// For each row: alternate a search for each group's signed scale with weighted k-means on the
// table; then round the scales to bytes, and search again among neighbouring bytes.
#include "fit.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "bitstream.h"
#include "kernels/tile.h"
#include "threads.h"

namespace anybit {

namespace {

using Floats = std::vector<float>;

constexpr int kTableRounds = 5;
constexpr float kTiny = 1e-30f;

// Starting tables: what this fit converges to on normal weights. A group's largest weight is sent
// to the negative end, so that end reaches further.
constexpr int8_t kFirstTables[3][kTableEntries] = {
    {-64, -22, 11, 48},
    {-64, -41, -23, -8, 6, 20, 36, 56},
    {-64, -51, -41, -32, -24, -17, -10, -4, 2, 8, 14, 21, 28, 36, 46, 57},
};

int8_t to_byte(float value) { return int8_t(std::rint(std::clamp(value, -127.0f, 127.0f))); }

float largest(const Floats& values) {
    float top = 0;
    for (float value : values) top = std::max(top, std::fabs(value));
    return top;
}

// A scale and an offset for each group, and the weighted error that they give.
struct Grids {
    Floats scales, offsets, errors;
    explicit Grids(int64_t groups) : scales(groups), offsets(groups), errors(groups) {}
};

class RowFitter {
  public:
    RowFitter(const Kernels& kernels, const Matrix& m, const Floats& importance)
        : kernels_(kernels),
          m_(m),
          learns_table_(m.table_type == TableType::kPerRow),
          entries_(1 << m.bits),
          importance_(importance),
          x_(importance.size()),
          codes_(importance.size()),
          inverse_scales_(importance.size() / kBlockCols),
          block_offsets_(inverse_scales_),
          sum_q_(inverse_scales_),
          sum_qq_(inverse_scales_),
          sum_xq_(inverse_scales_),
          sum_w_(m.groups),
          sum_x_(m.groups),
          sum_xx_(m.groups),
          low_(m.groups),
          high_(m.groups),
          best_(m.groups),
          trial_(m.groups),
          start_(m.groups) {}

    // Where a column lies in a Trial's arrays.
    static int64_t place(int64_t col) {
        const int64_t block = col / kBlockCols, lane = block % kTileRows;
        return (block - lane) * kBlockCols + col % kBlockCols * kTileRows + lane;
    }

    void fit(const float* weights, int64_t row, const Parts& parts) {
        const float magnitude = load(weights);
        if (learns_table_) std::copy_n(kFirstTables[m_.bits - 2], kTableEntries, table_);
        search_grids();
        for (int round = 0; learns_table_ && round < kTableRounds; ++round) {
            update_table(true);
            round == kTableRounds / 2 ? search_grids() : polish_grids();
        }
        round_grids();
        if (learns_table_) {
            update_table(false);
            search_bytes(1);
        }
        store(row, magnitude, parts);
    }

  private:
    // Takes the row, divided by its largest magnitude, which it returns.
    float load(const float* weights) {
        float magnitude = 0;
        for (int64_t col = 0; col < m_.cols; ++col)
            magnitude = std::max(magnitude, std::fabs(weights[col]));
        const float inverse = magnitude > kTiny ? 1 / magnitude : 0;
        const int64_t size = int64_t{kBlockCols} << m_.group_shift;
        for (int64_t g = 0; g < m_.groups; ++g) {
            float w = 0, wx = 0, wxx = 0, low = 1, high = -1;
            for (int64_t col = g * size; col < std::min(m_.cols, (g + 1) * size); ++col) {
                const int64_t at = place(col);
                const float x = x_[at] = weights[col] * inverse;
                w += importance_[at], wx += importance_[at] * x, wxx += importance_[at] * x * x;
                low = std::min(low, x), high = std::max(high, x);
            }
            sum_w_[g] = w, sum_x_[g] = wx, sum_xx_[g] = wxx, low_[g] = low, high_[g] = high;
        }
        return magnitude;
    }

    float first_entry() const { return float(learns_table_ ? table_[0] : -entries_ / 2); }
    float last_entry() const {
        return float(learns_table_ ? table_[entries_ - 1] : entries_ / 2 - 1);
    }

    // Rounds the row to the grids, leaving each group's sums in the sum arrays.
    void round_to(const Grids& grids, bool keep_codes) {
        for (int64_t block = 0; block < m_.blocks; ++block) {
            const float scale = grids.scales[block >> m_.group_shift];
            inverse_scales_[block] = std::fabs(scale) > kTiny ? 1 / scale : 0;
            block_offsets_[block] = grids.offsets[block >> m_.group_shift];
        }
        kernels_.run_trial({x_.data(), importance_.data(), m_.blocks, inverse_scales_.data(),
                            block_offsets_.data(), learns_table_ ? table_ : nullptr, m_.bits,
                            sum_q_.data(), sum_qq_.data(), sum_xq_.data(),
                            keep_codes ? codes_.data() : nullptr});
        if (m_.group_shift == 0) return;
        for (Floats* sums : {&sum_q_, &sum_qq_, &sum_xq_})
            for (int64_t g = 0; g < m_.groups; ++g) {
                const auto first = sums->begin() + (g << m_.group_shift);
                const auto end = sums->begin() + std::min(m_.blocks, (g + 1) << m_.group_shift);
                (*sums)[g] = std::accumulate(first, end, 0.0f);
            }
    }

    // Moves the trial's grids to the least-squares fit of its codes.
    void solve_trial() {
        for (int64_t g = 0; g < m_.groups; ++g) {
            if (!m_.has_offsets) {
                trial_.scales[g] = sum_xq_[g] / (sum_qq_[g] + kTiny);
                continue;
            }
            const float mean_q = sum_q_[g] / sum_w_[g], spread = sum_qq_[g] - mean_q * sum_q_[g];
            if (spread > 1e-4f * sum_qq_[g])
                trial_.scales[g] = (sum_xq_[g] - mean_q * sum_x_[g]) / spread;
            trial_.offsets[g] = sum_x_[g] / sum_w_[g] - trial_.scales[g] * mean_q;
        }
    }

    // Each group takes the trial's grid where that is better than its best.
    void try_grids(bool solve) {
        round_to(trial_, false);
        if (solve) solve_trial();
        for (int64_t g = 0; g < m_.groups; ++g) {
            const double s = trial_.scales[g], o = trial_.offsets[g];
            trial_.errors[g] = float(sum_xx_[g] + s * (s * sum_qq_[g] - 2 * sum_xq_[g]) +
                                     o * (o * sum_w_[g] + 2 * (s * sum_q_[g] - sum_x_[g])));
        }
        for (int64_t g = 0; g < m_.groups; ++g) {
            const bool better = trial_.errors[g] < best_.errors[g];
            const float scales[] = {best_.scales[g], trial_.scales[g]},
                        offsets[] = {best_.offsets[g], trial_.offsets[g]};
            best_.scales[g] = scales[better],
            best_.offsets[g] = offsets[better];  // no branch to mispredict
            best_.errors[g] = std::min(best_.errors[g], trial_.errors[g]);
        }
    }

    void forget_errors() { std::fill(best_.errors.begin(), best_.errors.end(), INFINITY); }

    // Stretches the table over each group, both ways round, a little past its extremes and short
    // of them.
    void search_grids() {
        forget_errors();
        // Finer formats gain nothing from clipping more than a few of their steps.
        const float stride = std::min(0.04f, 0.4f / float(entries_));
        const float first = first_entry(), last = last_entry();
        for (int step = -8; step <= 8; ++step)
            for (const bool flipped : {false, true}) {
                const float stretch = 1 + stride * float(step);
                for (int64_t g = 0; g < m_.groups; ++g) {
                    const float low = flipped ? -high_[g] : low_[g],
                                high = flipped ? -low_[g] : high_[g];
                    const float span = m_.has_offsets ? (high - low) / (last - first)
                                                      : std::max(low / std::min(first, -1.0f),
                                                                 high / std::max(last, 1.0f));
                    const float scale = trial_.scales[g] = (flipped ? -span : span) / stretch;
                    trial_.offsets[g] =
                        m_.has_offsets ? (low_[g] + high_[g] - scale * (first + last)) / 2 : 0;
                }
                try_grids(true);
            }
        polish_grids();
    }

    // A narrow search around the present grids.
    void polish_grids() {
        start_ = best_;
        forget_errors();
        for (const float step : {0.0f, -0.2f, 0.2f}) {
            trial_ = start_;
            for (float& scale : trial_.scales) scale *= 1 + step / float(entries_);
            try_grids(true);
        }
    }

    // One step of weighted k-means. With `rescale`, the table is stretched over all 7 bits, and
    // the scales shrink to match.
    void update_table(bool rescale) {
        round_to(best_, true);
        float pull[kTableEntries] = {}, mass[kTableEntries] = {};
        for (int64_t block = 0; block < m_.blocks; ++block) {
            const float scale = best_.scales[block >> m_.group_shift],
                        offset = best_.offsets[block >> m_.group_shift];
            const int64_t at = place(block * kBlockCols);
            uint8_t codes[kBlockCols];
            copy_codes(block, codes);
            for (int col = 0; col < kBlockCols; ++col) {
                const float weight = importance_[at + col * kTileRows] * scale;
                pull[codes[col]] += weight * (x_[at + col * kTileRows] - offset);
                mass[codes[col]] += weight * scale;
            }
        }
        float centres[kTableEntries];
        for (int i = 0; i < entries_; ++i)
            centres[i] = mass[i] > kTiny ? pull[i] / mass[i] : float(table_[i]);
        std::sort(centres, centres + entries_);
        float unit = 1;
        if (rescale) unit = std::max({centres[0] / -64, centres[entries_ - 1] / 63, 0.25f});
        for (float& scale : best_.scales) scale *= unit;
        // Entries must rise strictly, within -64..63.
        for (int i = 0, floor = -64; i < entries_; floor = table_[i++] + 1)
            table_[i] =
                int8_t(std::clamp<int>(to_byte(centres[i] / unit), floor, 64 - entries_ + i));
    }

    void round_grids() {
        row_scale_ = largest(best_.scales) / 127;
        row_offset_ = largest(best_.offsets) / 127;
        search_bytes(2);
    }

    static int8_t byte_of(float value, float unit, int step = 0) {
        return unit > kTiny ? to_byte(value / unit + float(step)) : 0;
    }

    // Tries the byte scales within `reach` of the present ones, and the neighbouring offsets.
    void search_bytes(int reach) {
        start_ = best_;
        forget_errors();
        const int offset_reach = m_.has_offsets ? 1 : 0;
        for (int step = -reach; step <= reach; ++step)
            for (int offset_step = -offset_reach; offset_step <= offset_reach; ++offset_step) {
                for (int64_t g = 0; g < m_.groups; ++g) {
                    trial_.scales[g] = row_scale_ * byte_of(start_.scales[g], row_scale_, step);
                    trial_.offsets[g] =
                        row_offset_ * byte_of(start_.offsets[g], row_offset_, offset_step);
                }
                try_grids(false);
            }
    }

    void copy_codes(int64_t block, uint8_t* codes) const {
        const int64_t lane = block % kTileRows;
        for (int step = 0; step < kSteps; ++step)
            std::memcpy(codes + 4 * step,
                        &codes_[(block - lane) * kBlockCols + 4 * (step * kTileRows + lane)], 4);
    }

    void store(int64_t row, float magnitude, const Parts& parts) {
        round_to(best_, true);
        specialize_bits(m_, [&](auto bits) {
            constexpr int kBits = bits;
            for (int64_t block = 0; block < m_.blocks; ++block) {
                uint8_t codes[kBlockCols];
                copy_codes(block, codes);
                write_codes<kBits>(codes, parts.codes + (row * m_.blocks + block) * 4 * kBits);
            }
        });
        parts.row_scales[row] = row_scale_ * magnitude;
        if (m_.has_offsets) parts.row_offsets[row] = row_offset_ * magnitude;
        for (int64_t g = 0; g < m_.groups; ++g) {
            static_cast<int8_t*>(parts.scales)[row * m_.groups + g] =
                byte_of(best_.scales[g], row_scale_);
            if (m_.has_offsets)
                parts.offsets[row * m_.groups + g] = byte_of(best_.offsets[g], row_offset_);
        }
        if (learns_table_)
            std::copy_n(table_, entries_, static_cast<int8_t*>(parts.table) + row * entries_);
    }

    const Kernels& kernels_;
    const Matrix& m_;
    const bool learns_table_;
    const int entries_;
    // For each column:
    const Floats& importance_;
    Floats x_;
    std::vector<uint8_t> codes_;
    // For each block:
    Floats inverse_scales_, block_offsets_, sum_q_, sum_qq_, sum_xq_;
    // For each group:
    Floats sum_w_, sum_x_, sum_xx_, low_, high_;
    Grids best_, trial_, start_;
    int8_t table_[kTableEntries] = {};
    float row_scale_ = 0, row_offset_ = 0;
};

}  // namespace

void fit(const Kernels& kernels, const Spec& spec, const float* weights, const float* importance,
         const Parts& parts, int threads) {
    const Matrix m = describe(spec, nullptr);
    Floats spread((m.blocks + kTileRows - 1) / kTileRows * kTileRows * kBlockCols);
    for (int64_t col = 0; col < m.cols; ++col) spread[RowFitter::place(col)] = importance[col];
    const auto fit_tile = [&](int64_t tile) {
        RowFitter fitter(kernels, m, spread);
        for (int64_t row = tile * kTileRows; row < std::min(m.rows, (tile + 1) * kTileRows); ++row)
            fitter.fit(weights + row * m.cols, row, parts);
    };
    run_phases({{m.tiles, fit_tile}}, threads);
}

}  // namespace anybit
