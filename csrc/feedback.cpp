#include "feedback.h"

#include <algorithm>

#include "threads.h"

namespace anybit {

namespace {

constexpr int64_t kRowsInTask = 16;
constexpr float kNoOffsets[kCandidates] = {};

uint8_t code_of(float level, const float* table, int bits) {
    if (!table) return uint8_t(int(level) + (1 << (bits - 1)));
    int below = 0;
    for (int entry = 0; entry < 1 << bits; ++entry) below += table[entry] < level;
    return uint8_t(below);
}

void search_row(const Kernels& kernels, const GroupSearch& s, int64_t row) {
    const float* table = s.tables ? s.tables + (row << s.bits) : nullptr;
    float losses[kCandidates], levels[kMaxGroupCols * kCandidates], least = 0;
    for (int first = 0; first < s.candidates; first += kCandidates) {
        const int64_t at = row * s.candidates + first;
        kernels.audition({s.values + row * s.cols, s.feedback, s.importance, s.cols, table, s.bits,
                          s.scales + at, s.offsets ? s.offsets + at : kNoOffsets, losses, levels});
        const int64_t lane = std::min_element(losses, losses + kCandidates) - losses;
        if (first && !(losses[lane] < least)) continue;
        least = losses[lane];
        s.choices[row] = first + lane;
        for (int col = 0; col < s.cols; ++col)
            s.codes[row * s.cols + col] = code_of(levels[col * kCandidates + lane], table, s.bits);
    }
}

}  // namespace

void search_group(const Kernels& kernels, const GroupSearch& search, int threads) {
    const auto search_rows = [&](int64_t task) {
        const int64_t end = std::min(search.rows, (task + 1) * kRowsInTask);
        for (int64_t row = task * kRowsInTask; row < end; ++row) search_row(kernels, search, row);
    };
    run_phases({{(search.rows + kRowsInTask - 1) / kRowsInTask, search_rows}}, threads);
}

}  // namespace anybit
