// Low-rank updates, a different one for each sequence of a step.
#pragma once

#include <optional>

#include "projection.h"

namespace anybit {

// An adapter's change to the product y of x: y = gains * y + up(down(x)). Both are fp32 matrices.
struct Update {
    Weight down, up;
    const float* gains;  // may be null
};
using Updates = std::vector<std::optional<Update>>;  // one for each adapter, or none at all

// Updates that run as two phases, down and up.
class UpdateTasks {
  public:
    // Changes y's rows from `first` to `end`. `adapter_of(row)` is counted from 1.
    void add(Step& step, const Updates& updates, Value x, Value y, int64_t first, int64_t end,
             const std::function<int32_t(int64_t)>& adapter_of);
    void queue(Step& step) &&;

  private:
    // Neighbouring rows that take the same update.
    struct Run {
        const Update* update;
        const float* x;
        float* narrow;  // [tokens, rank]
        float* y;
        int64_t tokens;
    };

    void down(const Kernels& kernels, int64_t task) const;
    void up(const Kernels& kernels, int64_t task) const;

    std::vector<Run> runs_;
    std::vector<std::pair<size_t, int64_t>> downs_, ups_;  // a run, and the matrix's first row
};

}  // namespace anybit
