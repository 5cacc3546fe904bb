// The attention kernels that each instruction set provides, and the pages that they read.
#pragma once

#include "../matrix.h"

namespace anybit {

// The KV cache is cut into pages of 16 positions. For one layer and one KV head, a page holds
//
//   keys [key width][16 positions] | values [value width / 16][16 positions][16]
//   | int8: 16 scales for the keys, and 16 for the values
//
// so that both products of attention broadcast one operand against rows of 16. A latent cache's
// values are the start of its keys, so its pages hold only the keys and their scales.
constexpr int kPageTokens = 16;
// Softmax runs over fixed segments of positions, which are then merged in order. So a query's
// result is the same bits whether it is prefilled, decoded, or split between threads.
constexpr int kSegmentTokens = 256;
constexpr int kMaxHeadDim = 576;
constexpr int kMaxQueries = 6;

struct HeadCache {
    uint8_t* data;         // this layer's and head's share of page 0
    const int32_t* pages;  // one sequence's
    int64_t page_stride;
    int key_width, value_width;  // the head's dimensions, padded to multiples of 16
    bool latent;
    Element element;  // kFloat16 or kInt8
};

// A query's state is a weighted sum of values, the largest score, and the sum of weights.
constexpr int kStateExtra = 2;

struct Queries {
    const float* values;  // [count][key width], already scaled
    // The first position that each sees, and the one after its last. Neither list ever falls.
    const int32_t* firsts;
    const int32_t* ends;
    int count;      // at most kMaxQueries
    float softcap;  // 0 for none
    bool cold;      // the segment is not yet in cache
};

struct AttentionKernels {
    // Each is padded to its width.
    void (*store_position)(const HeadCache&, int32_t position, const float* key,
                           const float* value);
    // states: [count][value width + kStateExtra], over this segment alone.
    void (*attend)(const HeadCache&, const Queries&, int32_t segment, float* states);
    void (*merge_state)(float* total, const float* next, int width);
};

}  // namespace anybit
