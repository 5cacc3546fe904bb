// Runs work on the host's thread pool. We start no threads: two spinning pools on the same cores
// ruin both.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace anybit {

// The signature of libtorch's stable `torch_parallel_for`.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t, int64_t, void*), void* context);

// Until this is called, all work runs on the calling thread.
void set_parallel_for(ParallelFor parallel_for);

struct Phase {
    int64_t tasks;
    std::function<void(int64_t task)> run;
    // Optional. Fetches what a task will read, while earlier phases may still be running.
    std::function<void(int64_t task)> warm = nullptr;
};

// Runs the phases in order, inside one parallel region. It finishes however few of the threads
// the pool really lends, since a thread waits for tasks and never for another thread.
void run_phases(const std::vector<Phase>& phases, int threads);

}  // namespace anybit
