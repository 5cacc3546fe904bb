// The attention kernels that each instruction set provides, and the pages that they read.
#pragma once

#include "../matrix.h"

namespace anybit {

// The KV cache is cut into pages of 16 positions. For one layer and one KV head, a page holds
//
//   keys [width][16 positions] | values [width / 16][16 positions][16] | int8: 2 x 16 scales
//
// so that both products of attention broadcast one operand against rows of 16.
constexpr int kPageTokens = 16;
// Softmax runs over fixed segments of positions, which are then merged in order. So a query's
// result is the same bits whether it is prefilled, decoded, or split between threads.
constexpr int kSegmentTokens = 256;
constexpr int kMaxHeadDim = 512;
constexpr int kMaxQueries = 6;

struct HeadCache {
    uint8_t* data;         // this layer's and head's share of page 0
    const int32_t* pages;  // one sequence's
    int64_t page_stride;
    int width;        // the head's dimension, padded to a multiple of 16
    Element element;  // kFloat16 or kInt8
};

// A query's state is `width` weighted sums of values, the largest score, and the sum of weights.
constexpr int kStateExtra = 2;

struct Queries {
    const float* values;  // [count][width], already scaled
    const int32_t* positions;
    int count;       // at most kMaxQueries
    int32_t window;  // how many positions each sees, itself included
    float softcap;   // 0 for none
    bool cold;       // the segment is not yet in cache
};

struct AttentionKernels {
    // key, value: [width]
    void (*store_position)(const HeadCache&, int32_t position, const float* key,
                           const float* value);
    // states: [count][width + kStateExtra], over this segment alone.
    void (*attend)(const HeadCache&, const Queries&, int32_t segment, float* states);
    void (*merge_state)(float* total, const float* next, int width);
};

}  // namespace anybit
