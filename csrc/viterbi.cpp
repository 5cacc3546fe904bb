#include "viterbi.h"

#include <algorithm>

#include "scratch.h"
#include "threads.h"

namespace anybit {

namespace {

// Levels are odd, so the nearest of a subset is the same all through each unit interval.
std::vector<NearestLevels> nearest_levels(const float* levels, int count) {
    std::vector<NearestLevels> table(2 * kLevelBound);
    for (int subset = 0; subset < 4; ++subset)
        for (int at = 0, index = subset; at < 2 * kLevelBound; ++at) {
            const float twice = float(2 * (at - kLevelBound) + 1);
            while (index + 4 < count && levels[index] + levels[index + 4] < twice) index += 4;
            table[at].levels[subset] = levels[index];
            table[at].upper_bits[subset] = uint8_t(index >> 2);
        }
    return table;
}

}  // namespace

void search_path(const Kernels& kernels, const PathSearch& s, int threads) {
    const std::vector<NearestLevels> nearest = nearest_levels(s.levels, 2 << s.bits);
    const auto search_rows = [&](int64_t task) {
        const int64_t row = task * kPathRows;
        Scratch scratch;  // too large for a small stack
        kernels.viterbi({int(std::min<int64_t>(kPathRows, s.rows - row)), s.cols, nearest.data(),
                         s.aims + row * s.cols, s.before + row * kPathMemory, s.feedback,
                         s.importance, scratch.take<float>(kPathScratch), s.codes + row * s.cols});
    };
    run_phases({{(s.rows + kPathRows - 1) / kPathRows, search_rows}}, threads);
}

}  // namespace anybit
