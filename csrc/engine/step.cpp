#include "step.h"

#include <algorithm>

namespace anybit {

Step::Step(const Kernels& kernels, std::vector<Chunk> chunks, int threads, Scratch& scratch)
    : kernels(kernels), chunks(std::move(chunks)), threads(threads), scratch(scratch) {
    list_tokens();
}

void Step::list_tokens() {
    for (auto* list : {&tokens, &positions, &chunk_of, &axis_positions, &reaches, &saves,
                       &chunk_starts, &output_rows})
        list->clear();
    for (size_t index = 0; index < chunks.size(); ++index) {
        const Chunk& chunk = chunks[index];
        const int32_t row = int32_t(tokens.size()), count = int32_t(chunk.tokens.size());
        chunk_starts.push_back(row);
        for (int32_t i = 0; i < count; ++i) {
            const int32_t position = chunk.first_position + i;
            if (i >= count - chunk.outputs) output_rows.push_back(row + i);
            tokens.push_back(chunk.tokens[i]);
            positions.push_back(position);
            chunk_of.push_back(int32_t(index));
            for (int axis = 0; axis < 3; ++axis)
                axis_positions.push_back(
                    chunk.axis_positions.empty() ? position : chunk.axis_positions[axis][i]);
            reaches.push_back(position);
            saves.push_back(kNoSlot);
        }
        for (const auto& [start, end] : chunk.spans)
            std::fill_n(&reaches[row + start - chunk.first_position], end - start, end - 1);
        for (const auto& [after, slot] : chunk.saves) saves[row + after - 1] = slot;
    }
    chunk_starts.push_back(int32_t(tokens.size()));
}

void Step::for_each_row(int64_t rows, Task task) {
    if (rows != open_rows_) close_rows();
    open_rows_ = rows;
    row_tasks_.push_back(std::move(task));
}

void Step::for_each_task(int64_t tasks, Task task, Task warm) {
    close_rows();
    phases_.push_back({tasks, std::move(task), std::move(warm)});
}

void Step::flush() {
    finish();
    phases_.clear();
    flushed_ = true;
}

void Step::finish() {
    close_rows();
    run_phases(phases_, threads);
}

// A sliding window may have left its first segment since, which then counts for nothing.
bool Step::can_repeat(const std::vector<Chunk>& next) const {
    const auto follows = [](const Chunk& a, const Chunk& b) {
        const int32_t last = b.first_position + int32_t(b.tokens.size()) - 1;
        return a.tokens.size() == b.tokens.size() && a.outputs == b.outputs &&
               a.adapter == b.adapter && a.first_position <= b.first_position &&
               a.first_position / kSegmentTokens == last / kSegmentTokens;
    };
    return !flushed_ && std::equal(chunks.begin(), chunks.end(), next.begin(), next.end(), follows);
}

void Step::repeat(std::vector<Chunk> next) {
    chunks = std::move(next);
    list_tokens();
    finish();
}

void Step::close_rows() {
    if (row_tasks_.empty()) return;
    phases_.push_back({open_rows_, [tasks = std::move(row_tasks_)](int64_t row) {
                           for (const Task& task : tasks) task(row);
                       }});
    row_tasks_.clear();
}

}  // namespace anybit
