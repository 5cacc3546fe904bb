#include "training.h"

#include <algorithm>

#include "linear.h"
#include "scratch.h"
#include "threads.h"

namespace anybit {

// Only an output head has more. Its gradients take tens of megabytes, once a step.
constexpr int64_t kRowsWorthFreeing = 1 << 15;

void linear_transposed(const Kernels& kernels, const Matrix& matrix, const float* y, float* x,
                       int64_t tokens, int threads) {
    thread_local Scratch scratch;
    // A trellis matrix's product is in its rotated basis, until the last phase.
    const bool rotated = matrix.table_type == TableType::kTrellis;
    const int64_t cols = rotated ? matrix.blocks * kBlockCols : matrix.cols;
    Product p{};
    // Only its shape is read, and the bias that 4-bit formats share with our rounded weights.
    p.matrix = describe(
        {cols, matrix.rows, 4, kBlockCols, TableType::kEven, ScaleType::kInt8, false}, nullptr);
    p.interleave = kernels.int8.many_tokens;
    for (int64_t first = 0; first < tokens; first += kMaxSliceTokens) {
        p.x = y + first * matrix.rows;
        p.tokens = std::min<int64_t>(kMaxSliceTokens, tokens - first);
        const int64_t padded = (p.tokens + p.interleave - 1) / p.interleave * p.interleave;
        scratch.reset();
        p.blocks = scratch.take<ActivationBlock>(padded * p.matrix.blocks);
        float* out = x + first * matrix.cols;
        p.y = cols == matrix.cols ? out : scratch.take<float>(p.tokens * cols);
        const auto rotate_back = [&](int64_t token) {
            kernels.trellis.rotate_back(matrix, p.y + token * cols, rotation_work(matrix),
                                        out + token * matrix.cols);
        };
        run_phases({{padded, [&](int64_t token) { kernels.int8.prepare(p, token); }},
                    {matrix.blocks, [&](int64_t block) { kernels.transposed(p, matrix, block); }},
                    {rotated ? p.tokens : 0, rotate_back}},
                   threads);
    }
    if (matrix.rows > kRowsWorthFreeing) scratch = Scratch{};
}

void adamw_step(const Kernels& kernels, const AdamW& step, int threads) {
    constexpr int64_t kBlocksInTask = 64;
    const int64_t blocks = (step.count + kMomentBlock - 1) / kMomentBlock;
    const int64_t tasks = (blocks + kBlocksInTask - 1) / kBlocksInTask;
    const auto run = [&](int64_t task) {
        const int64_t end = std::min(blocks, (task + 1) * kBlocksInTask);
        for (int64_t block = task * kBlocksInTask; block < end; ++block) kernels.adamw(step, block);
    };
    run_phases({{tasks, run}}, tasks > 1 ? threads : 1);
}

}  // namespace anybit
