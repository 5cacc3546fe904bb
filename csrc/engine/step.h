// One step of a model over a batch: its sequences, and the phases that its operations queue.
#pragma once

#include <functional>
#include <vector>

#include "../kernels/api.h"
#include "../scratch.h"
#include "../threads.h"

namespace anybit {

// In place of a token id: the position's embedding is given.
constexpr int32_t kEmbedded = -1;
constexpr int32_t kNoSlot = -1;

using Pairs = std::vector<std::pair<int32_t, int32_t>>;

struct Chunk {
    std::vector<int32_t> tokens;
    int32_t first_position;
    std::vector<int32_t> pages;
    int32_t outputs;      // how many of its last tokens need logits
    int32_t adapter = 0;  // counted from 1
    // anybit/ir/step.py describes the rest, as Extras.
    std::vector<int32_t> window_pages = {};
    int32_t source = kNoSlot;
    Pairs saves = {};
    std::vector<std::vector<int32_t>> axis_positions = {};
    Pairs spans = {};

    const std::vector<int32_t>& pages_for(bool has_window) const {
        return has_window && !window_pages.empty() ? window_pages : pages;
    }
};

// One recurrent layer's state in each slot.
struct StateSlots {
    float* data;
    int64_t stride;

    float* slot(int32_t index) const { return data + index * stride; }
};

// Float rows: one for each of the step's tokens, or for each of its outputs.
struct Value {
    float* data;
    int64_t width, stride;
    bool per_output;

    float* row(int64_t index) const { return data + index * stride; }
};

using Task = std::function<void(int64_t)>;

class Step {
  public:
    Step(const Kernels& kernels, std::vector<Chunk> chunks, int threads, Scratch& scratch);
    Step(const Step&) = delete;  // its phases point at it

    int64_t rows(const Value& value) const {
        return int64_t(value.per_output ? output_rows.size() : tokens.size());
    }

    int32_t adapter_of(int64_t token) const { return chunks[chunk_of[token]].adapter; }

    // Queues work in which row i touches only row i of any value. Neighbouring calls share one
    // phase, so a row stays in cache from the residual add to the next product's input.
    void for_each_row(int64_t rows, Task task);
    // Queues work that waits for all before it, and that all after it waits for.
    void for_each_task(int64_t tasks, Task task, Task warm = nullptr);
    // Runs what is queued.
    void flush();
    // The same, but keeps the phases for `repeat`.
    void finish();

    // Queueing takes a tenth of a small model's decoding, so a step of the same shape reuses the
    // last one's phases. Hence an operation may, while it queues, look at no token, page or slot,
    // and at positions only to find their segments; or else it must flush.
    bool can_repeat(const std::vector<Chunk>& next) const;
    void repeat(std::vector<Chunk> next);

    const Kernels& kernels;
    std::vector<Chunk> chunks;
    const int threads;
    // Each operation that uses this rewinds it first, and must end its use with a phase of tasks.
    Scratch& scratch;
    // For each token:
    std::vector<int32_t> tokens, positions, chunk_of;
    std::vector<int32_t> axis_positions;  // three each
    std::vector<int32_t> reaches;  // the last position that it sees, in layers that see spans
    std::vector<int32_t> saves;    // the slot to write the state to after it, or kNoSlot
    // Each chunk's first row, and then the end of the last.
    std::vector<int32_t> chunk_starts;
    std::vector<int32_t> output_rows;

  private:
    void list_tokens();
    void close_rows();

    std::vector<Phase> phases_;
    std::vector<Task> row_tasks_;
    int64_t open_rows_ = 0;
    bool flushed_ = false;
};

using Operation = std::function<void(Step&)>;

}  // namespace anybit
