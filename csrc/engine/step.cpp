#include "step.h"

namespace anybit {

Step::Step(const Kernels& kernels, const std::vector<Chunk>& chunks, int threads, Scratch& scratch)
    : kernels(kernels), chunks(chunks), threads(threads), scratch(scratch) {
    for (size_t index = 0; index < chunks.size(); ++index) {
        const Chunk& chunk = chunks[index];
        const int32_t count = int32_t(chunk.tokens.size());
        for (int32_t i = 0; i < count; ++i) {
            if (i >= count - chunk.outputs) output_rows.push_back(int32_t(tokens.size()));
            tokens.push_back(chunk.tokens[i]);
            positions.push_back(chunk.first_position + i);
            chunk_of.push_back(int32_t(index));
        }
    }
}

void Step::for_each_row(int64_t rows, Task task) {
    if (rows != open_rows_) close_rows();
    open_rows_ = rows;
    row_tasks_.push_back(std::move(task));
}

void Step::for_each_task(int64_t tasks, Task task) {
    close_rows();
    phases_.push_back({tasks, std::move(task)});
}

void Step::flush() {
    close_rows();
    run_phases(phases_, threads);
    phases_.clear();
}

void Step::close_rows() {
    if (row_tasks_.empty()) return;
    phases_.push_back({open_rows_, [tasks = std::move(row_tasks_)](int64_t row) {
                           for (const Task& task : tasks) task(row);
                       }});
    row_tasks_.clear();
}

}  // namespace anybit
