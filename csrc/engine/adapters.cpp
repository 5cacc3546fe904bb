// Low-rank updates, a different one for each sequence of a step.
#include <algorithm>

#include "operations.h"

namespace anybit {

namespace {

// One task's share of an update's output, which it keeps on the stack.
constexpr int64_t kTokens = 24, kRows = 256;

// Neighbouring tokens that take the same update.
struct Run {
    const Update* update;
    const float* x;
    float* narrow;  // [tokens, rank]
    float* y;
    int64_t tokens;
};

struct Job {
    std::vector<Run> runs;
    std::vector<std::pair<size_t, int64_t>> downs, ups;  // a run, and the matrix's first row

    void add(const Run& run) {
        for (int64_t row = 0; row < run.update->down.dense.rows; row += kTileRows)
            downs.push_back({runs.size(), row});
        for (int64_t row = 0; row < run.update->up.dense.rows; row += kRows)
            ups.push_back({runs.size(), row});
        runs.push_back(run);
    }

    void down(const Kernels& kernels, int64_t task) const {
        const Run& run = runs[downs[task].first];
        kernels.layers.dense({run.update->down.dense, run.x, nullptr, run.narrow},
                             downs[task].second / kTileRows, 0, run.tokens);
    }

    void up(const Kernels& kernels, int64_t task) const {
        const Run& run = runs[ups[task].first];
        const Weight& whole = run.update->up;
        const int64_t first = ups[task].second;
        DenseMatrix part = whole.dense;
        part.rows = std::min(kRows, part.rows - first);
        part.data += first * part.cols * sizeof(float);
        float changes[kTokens * kRows];
        const DenseProduct product{part, run.narrow, whole.bias ? whole.bias + first : nullptr,
                                   changes};
        for (int64_t tile = 0; tile * kTileRows < part.rows; ++tile)
            kernels.layers.dense(product, tile, 0, run.tokens);
        for (int64_t token = 0; token < run.tokens; ++token) {
            float* __restrict y = run.y + token * whole.dense.rows + first;
            if (const float* gains = run.update->gains)
                for (int64_t i = 0; i < part.rows; ++i) y[i] *= gains[first + i];
            for (int64_t i = 0; i < part.rows; ++i) y[i] += changes[token * part.rows + i];
        }
    }
};

}  // namespace

Operation adapt(Value x, std::vector<Updates> updates, std::vector<Value> outs) {
    return [=](Step& step) {
        const auto adapter_of = [&](int64_t row) {
            return size_t(
                step.chunks[step.chunk_of[x.per_output ? step.output_rows[row] : row]].adapter);
        };
        step.scratch.rewind();
        Job job;
        for (int64_t row = 0, end = 0, rows = step.rows(x); row < rows; row = end) {
            const size_t adapter = adapter_of(row);
            while (end < std::min(rows, row + kTokens) && adapter_of(end) == adapter) ++end;
            for (size_t i = 0; adapter && i < outs.size(); ++i)
                if (const auto& update = updates[i].at(adapter - 1))
                    job.add({&*update, x.row(row),
                             step.scratch.take<float>((end - row) * update->down.dense.rows),
                             outs[i].row(row), end - row});
        }
        if (job.runs.empty()) return;
        const auto shared = std::make_shared<Job>(std::move(job));
        step.for_each_task(int64_t(shared->downs.size()),
                           [shared, &step](int64_t task) { shared->down(step.kernels, task); });
        step.for_each_task(int64_t(shared->ups.size()),
                           [shared, &step](int64_t task) { shared->up(step.kernels, task); });
    };
}

}  // namespace anybit
