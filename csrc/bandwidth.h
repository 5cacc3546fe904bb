// The ceiling for one token: how fast this machine reads memory.
#pragma once

#include "kernels/api.h"

namespace anybit {

// Reads `data` in the widest registers, in `streams` interleaved runs on each thread and with
// software prefetch `distance` bytes ahead (0 for none). Returns the OR of the bytes read.
int read_memory(const Kernels& kernels, const uint8_t* data, int64_t bytes, int streams,
                int distance, int threads);

}  // namespace anybit
