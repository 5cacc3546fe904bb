// Reads memory and does nothing else, to measure bandwidth.
#pragma once

#include "api.h"
#include "unroll.h"

namespace anybit {
namespace {

template <class I>
int read(const uint8_t* data, int64_t bytes, int streams, int distance) {
    using V = typename I::V;
    const int64_t run = bytes / streams / kLineBytes * kLineBytes;
    V seen = I::splat8(0);
    for (int64_t at = 0; at < run; at += kLineBytes)
        for (int stream = 0; stream < streams; ++stream) {
            const uint8_t* line = data + stream * run + at;
            if (distance) prefetch(reinterpret_cast<uintptr_t>(line) + distance);
            V all = I::load(line);
            for (size_t i = sizeof(V); i < kLineBytes; i += sizeof(V))
                all = I::bit_or(all, I::load(line + i));
            seen = I::bit_or(seen, all);
        }
    uint8_t lanes[sizeof(V)];
    I::store(lanes, seen);
    int result = 0;
    for (uint8_t byte : lanes) result |= byte;
    return result;
}

}  // namespace
}  // namespace anybit
