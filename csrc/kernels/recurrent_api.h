// The recurrent kernels that each instruction set provides. anybit/ir/recurrent.py has their
// formulas.
#pragma once

#include <cstdint>

namespace anybit {

constexpr int kMaxTaps = 64;

// One token's convolution, over some channels.
struct Taps {
    const float* const* inputs;  // [count], the oldest first
    const float* weights;        // [count][weight_stride]
    int64_t weight_stride;
    const float* bias;
    int count;
    bool silu;
};

// No column of a head's state depends on another, so it is cut into strips, each of which stays in
// L1 through a chunk's tokens. A strip is [key_dim][kStripColumns], and then a row that starts with
// a scale for all the rest. Decay changes only the scale, until that grows too small, which saves a
// multiplication for each element and token.
constexpr int kStripColumns = 32;

constexpr int64_t strip_floats(int64_t key_dim) { return (key_dim + 1) * kStripColumns; }

// Some columns of each of a chunk's tokens.
struct TokenRows {
    float* data;
    int64_t stride;
};

// A chunk's way through one strip.
struct StripScan {
    bool is_delta_rule;  // or else Mamba-2
    int key_dim, columns;
    int64_t tokens;
    TokenRows queries, keys, values, out;
    TokenRows log_decays, rates;  // one column each
    float decay_factor;           // multiplies the log decay: Mamba-2's A
    float skip;                   // Mamba-2's D
    float* slots;                 // this strip in slot 0
    int64_t slot_stride;
    int32_t source;        // negative for zeros
    const int32_t* saves;  // [tokens], negative for none
    float* work;           // room for a strip
};

struct RecurrentKernels {
    void (*convolve)(const Taps&, float* out, int64_t channels);
    void (*scan)(const StripScan&);
};

}  // namespace anybit
