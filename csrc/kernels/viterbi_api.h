// The kernel of Viterbi's search. csrc/viterbi.h describes the arrays.
#pragma once

#include <cstdint>

namespace anybit {

constexpr int kPathMemory = 6, kPathStates = 1 << kPathMemory;
constexpr int kPathRows = 16, kMaxPathCols = 256;
constexpr int kLevelBound = 256;
constexpr int kOwnMisses = 16;  // that each survivor feeds back for itself
constexpr int kPathScratch = kPathRows * (4 * kMaxPathCols + kPathStates * (kOwnMisses + 2));

// For each of the four subsets, whose levels' indices agree in their two lowest bits.
struct NearestLevels {
    float levels[4];
    uint8_t upper_bits[4];
};

struct Paths {
    int rows, cols;                // at most kPathRows and kMaxPathCols
    const NearestLevels* nearest;  // by floor(value) + kLevelBound
    const float* aims;
    const uint8_t* before;
    const float* feedback;
    const float* importance;
    float* scratch;  // [kPathScratch], aligned to a cache line
    uint8_t* codes;
};

}  // namespace anybit
