// What each instruction set provides. A kernel never allocates or schedules, and computes the
// slice of its output that it is given.
#pragma once

#include "../matrix.h"

namespace anybit {

// 32 activations in int8.
struct ActivationBlock {
    int8_t values[kBlockCols];
    float scale;
    int32_t unbias;  // cancels the bias of the weights' bytes, in the form that `dot` adds up
};

// y = x * matrix^T + bias. Prepared activations interleave `interleave` tokens, so that a register
// tile reads one stream: [token / interleave][block or column][token % interleave].
struct Product {
    Matrix matrix;
    const float* x;  // [tokens, cols]
    const float* bias;
    float* y;  // [tokens, rows]
    int64_t tokens;
    int interleave;
    ActivationBlock* blocks;  // for the int8 kernels
    float* block_sums;        // [token][block], where the matrix has offsets
    float* columns;           // for the float kernels
};

struct Slice {
    int64_t first_tile, end_tile;
    int64_t first_token, end_token;
};

constexpr int kMaxFewTokens = 16;
constexpr int kMaxSliceTokens = 528;

struct ProductKernels {
    int few_tokens;   // the most that `few` takes
    int many_tokens;  // the width of `many`'s register tile; slices start at multiples of it
    void (*prepare)(const Product&, int64_t token);  // a token past the last is zeroed
    void (*few)(const Product&, const Slice&);
    void (*many)(const Product&, const Slice&);
};

// One trial of the fit: round a row with a candidate scale and offset for each block. Arrays
// with a value for each block are padded to whole strips of 16 blocks.
struct Trial {
    const float* x;           // [strip][32 columns][16 blocks]
    const float* importance;  // likewise
    int64_t blocks;
    const float* inverse_scales;
    const float* offsets;
    const int8_t* table;  // 16 rising entries, or null for the integers that `bits` holds
    int bits;
    // Weighted sums over each block, of the rounded value q.
    float* sum_q;
    float* sum_qq;
    float* sum_xq;
    uint8_t* codes;  // [strip][8][16 blocks][4 columns], or null
};

struct Kernels {
    int panel_tiles;  // slices for `many` start at multiples of this
    ProductKernels int8;
    ProductKernels exact;
    // One token in int8, on two tiles, which may be the same.
    void (*one_token)(const Product&, int64_t first_tile, int64_t second_tile);
    void (*run_trial)(const Trial&);
    int (*read)(const uint8_t* data, int64_t bytes, int streams, int distance);
};

}  // namespace anybit
