#include "linear.h"

#include <algorithm>

#include "threads.h"

namespace anybit {

namespace {

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Below this many multiplications, waking the pool costs more than it saves.
constexpr int64_t kSerialWork = 1 << 16;

}  // namespace

ProductTasks::ProductTasks(const Kernels& kernels, const Product& product, bool exact, int threads,
                           Scratch& scratch)
    : kernels_(kernels),
      path_(exact ? kernels.exact : kernels.int8),
      p_(product),
      one_(!exact && p_.tokens == 1),
      few_(p_.tokens <= path_.few_tokens) {
    const Matrix& m = p_.matrix;
    p_.interleave = few_ ? int(p_.tokens) : path_.many_tokens;
    passes_ = ceil_div(p_.tokens, p_.interleave);
    const int64_t blocks = passes_ * p_.interleave * m.blocks;
    if (exact) {
        p_.columns = scratch.reserve<float>(blocks * kBlockCols);
    } else {
        uint8_t* memory =
            scratch.reserve<uint8_t>(blocks * (sizeof(ActivationBlock) + sizeof(float)));
        p_.blocks = reinterpret_cast<ActivationBlock*>(memory);
        p_.block_sums = reinterpret_cast<float*>(p_.blocks + blocks);
    }
    tiles_each_ = one_ ? 2 : few_ ? 1 : kernels.panel_tiles;
    row_tasks_ = ceil_div(m.tiles, tiles_each_);
    // Tokens are split only where the rows alone would leave threads idle.
    tokens_each_ = ceil_div(passes_, ceil_div(4 * threads, row_tasks_)) * p_.interleave;
    token_tasks_ = ceil_div(p_.tokens, tokens_each_);
}

void ProductTasks::prepare(int64_t task) const {
    for (int t = 0; t < p_.interleave; ++t) path_.prepare(p_, task * p_.interleave + t);
}

void ProductTasks::compute(int64_t task) const {
    const int64_t tiles = p_.matrix.tiles;
    if (one_)
        return kernels_.one_token(p_, task, task + row_tasks_ < tiles ? task + row_tasks_ : task);
    const int64_t tile = task % row_tasks_ * tiles_each_, token = task / row_tasks_ * tokens_each_;
    const Slice slice{tile, std::min(tile + tiles_each_, tiles), token,
                      std::min(token + tokens_each_, p_.tokens)};
    (few_ ? path_.few : path_.many)(p_, slice);
}

void linear(const Kernels& kernels, const Matrix& matrix, const float* x, const float* bias,
            float* y, int64_t tokens, bool exact, int threads) {
    thread_local Scratch scratch;
    if (matrix.rows * matrix.cols * tokens < kSerialWork) threads = 1;
    for (int64_t first = 0; first < tokens; first += kMaxSliceTokens) {
        Product p{};
        p.matrix = matrix;
        p.x = x + first * matrix.cols;
        p.bias = bias;
        p.y = y + first * matrix.rows;
        p.tokens = std::min<int64_t>(kMaxSliceTokens, tokens - first);
        const ProductTasks tasks(kernels, p, exact, threads, scratch);
        run_phases({{tasks.prepare_tasks(), [&](int64_t task) { tasks.prepare(task); }},
                    {tasks.compute_tasks(), [&](int64_t task) { tasks.compute(task); }}},
                   threads);
    }
}

}  // namespace anybit
