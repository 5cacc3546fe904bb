#include "adapters.h"

#include <algorithm>

#include "operations.h"

namespace anybit {

namespace {

// One task's share of an update's output, which it keeps on the stack.
constexpr int64_t kTokens = 24, kRows = 256;

}  // namespace

void UpdateTasks::add(Step& step, const Updates& updates, Value x, Value y, int64_t first,
                      int64_t end, const std::function<int32_t(int64_t)>& adapter_of) {
    if (updates.empty()) return;
    for (int64_t row = first, next = first; row < end; row = next) {
        const int32_t adapter = adapter_of(row);
        while (next < std::min(end, row + kTokens) && adapter_of(next) == adapter) ++next;
        if (!adapter || !updates.at(adapter - 1)) continue;
        const Update& update = *updates[adapter - 1];
        const int64_t rank = update.down.dense.rows, tokens = next - row;
        for (int64_t i = 0; i < rank; i += kTileRows) downs_.push_back({runs_.size(), i});
        for (int64_t i = 0; i < update.up.dense.rows; i += kRows) ups_.push_back({runs_.size(), i});
        runs_.push_back(
            {&update, x.row(row), step.scratch.take<float>(tokens * rank), y.row(row), tokens});
    }
}

void UpdateTasks::queue(Step& step) && {
    if (runs_.empty()) return;
    const auto shared = std::make_shared<UpdateTasks>(std::move(*this));
    step.for_each_task(int64_t(shared->downs_.size()),
                       [shared, &step](int64_t task) { shared->down(step.kernels, task); });
    step.for_each_task(int64_t(shared->ups_.size()),
                       [shared, &step](int64_t task) { shared->up(step.kernels, task); });
}

void UpdateTasks::down(const Kernels& kernels, int64_t task) const {
    const Run& run = runs_[downs_[task].first];
    kernels.layers.dense({run.update->down.dense, run.x, nullptr, run.narrow},
                         downs_[task].second / kTileRows, 0, run.tokens);
}

void UpdateTasks::up(const Kernels& kernels, int64_t task) const {
    const Run& run = runs_[ups_[task].first];
    const Weight& whole = run.update->up;
    const int64_t first = ups_[task].second;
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

Operation adapt(Value x, std::vector<Updates> updates, std::vector<Value> outs) {
    return [=](Step& step) {
        const auto adapter_of = [&](int64_t row) {
            return step.adapter_of(x.per_output ? step.output_rows[row] : row);
        };
        step.scratch.rewind();
        UpdateTasks tasks;
        for (size_t i = 0; i < outs.size(); ++i)
            tasks.add(step, updates[i], x, outs[i], 0, step.rows(x), adapter_of);
        std::move(tasks).queue(step);
    };
}

}  // namespace anybit
