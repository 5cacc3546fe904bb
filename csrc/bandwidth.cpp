#include "bandwidth.h"

#include <atomic>

#include "threads.h"

namespace anybit {

int read_memory(const Kernels& kernels, const uint8_t* data, int64_t bytes, int streams,
                int distance, int threads) {
    const int64_t each = bytes / threads;
    std::atomic<int> seen{0};
    const auto read = [&](int64_t task) {
        seen |= kernels.read(data + task * each, each, streams, distance);
    };
    run_phases({{threads, read}}, threads);
    return seen;
}

}  // namespace anybit
