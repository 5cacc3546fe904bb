#include "linear.h"

#include <algorithm>

#include "scratch.h"
#include "threads.h"

namespace anybit {

namespace {

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Below this many multiplications, waking the pool costs more than it saves.
constexpr int64_t kSerialWork = 1 << 16;

// At most kMaxSliceTokens tokens, which bounds the scratch memory.
void multiply(const Kernels& kernels, Product p, bool exact, int threads) {
    const Matrix& m = p.matrix;
    const ProductKernels& path = exact ? kernels.exact : kernels.int8;
    const bool few = p.tokens <= path.few_tokens;
    p.interleave = few ? int(p.tokens) : path.many_tokens;
    const int64_t passes = ceil_div(p.tokens, p.interleave);

    thread_local Scratch activations, sums;
    if (exact) {
        p.columns = activations.reserve<float>(passes * p.interleave * m.blocks * kBlockCols);
    } else {
        p.blocks = activations.reserve<ActivationBlock>(passes * p.interleave * m.blocks);
        p.block_sums = sums.reserve<float>(p.tokens * m.blocks);
    }

    const int64_t tiles_each = few ? 1 : kernels.panel_tiles;
    const int64_t row_tasks = ceil_div(m.tiles, tiles_each);
    // Tokens are split only where the rows alone would leave threads idle.
    const int64_t tokens_each = ceil_div(passes, ceil_div(4 * threads, row_tasks)) * p.interleave;
    const auto prepare = [&](int64_t pass) {
        for (int t = 0; t < p.interleave; ++t) path.prepare(p, pass * p.interleave + t);
    };
    const auto compute = [&](int64_t task) {
        const int64_t tile = task % row_tasks * tiles_each, token = task / row_tasks * tokens_each;
        const Slice slice{tile, std::min(tile + tiles_each, m.tiles), token,
                          std::min(token + tokens_each, p.tokens)};
        (few ? path.few : path.many)(p, slice);
    };
    if (m.rows * m.cols * p.tokens < kSerialWork) threads = 1;
    run_phases({{passes, std::cref(prepare)},
                {row_tasks * ceil_div(p.tokens, tokens_each), std::cref(compute)}},
               threads);
}

}  // namespace

void linear(const Kernels& kernels, const Matrix& matrix, const float* x, const float* bias,
            float* y, int64_t tokens, bool exact, int threads) {
    for (int64_t first = 0; first < tokens; first += kMaxSliceTokens) {
        Product p{};
        p.matrix = matrix;
        p.x = x + first * matrix.cols;
        p.bias = bias;
        p.y = y + first * matrix.rows;
        p.tokens = std::min<int64_t>(kMaxSliceTokens, tokens - first);
        multiply(kernels, p, exact, threads);
    }
}

}  // namespace anybit
