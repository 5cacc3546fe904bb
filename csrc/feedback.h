// Rounds one group of columns with error feedback, under the best of several scales for each row.
#pragma once

#include "kernels/api.h"

namespace anybit {

// The arrays are as in Audition, with a leading dimension of `rows` where marked.
struct GroupSearch {
    int64_t rows;
    int cols, bits, candidates;  // candidates is a multiple of kCandidates
    const float* values;         // [rows][cols]
    const float* feedback;
    const float* importance;
    const float* tables;   // [rows][2^bits], or null
    const float* scales;   // [rows][candidates]
    const float* offsets;  // [rows][candidates], or null
    int64_t* choices;      // [rows]: the first candidate with the least loss
    uint8_t* codes;        // [rows][cols]
};

void search_group(const Kernels& kernels, const GroupSearch& search, int threads);

}  // namespace anybit
