// Viterbi's search for the codes of a trellis format. anybit/formats/viterbi.py is its reference.
#pragma once

#include "kernels/api.h"

namespace anybit {

struct PathSearch {
    int64_t rows;
    int cols, bits;           // cols is at most kMaxPathCols
    const float* levels;      // [2^(bits + 1)], rising, odd, and within kLevelBound
    const float* aims;        // [rows][cols]
    const uint8_t* before;    // [rows][kPathMemory]
    const float* feedback;    // [cols][cols], or null
    const float* importance;  // [cols], with feedback
    uint8_t* codes;           // [rows][cols]
};

void search_path(const Kernels& kernels, const PathSearch& search, int threads);

}  // namespace anybit
