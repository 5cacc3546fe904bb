// Inputs and outputs for the engine's operations, and a way to run one.
#pragma once

#include "check.h"
#include "engine/program.h"

namespace anybit {

struct Rows {
    Floats data;
    int64_t width;

    Rows(int64_t count, int64_t width) : data(count * width), width(width) {}
    // Multiples of 1/64 in -2..2, which fp16 and bf16 hold exactly.
    Rows(int64_t count, int64_t width, Random& random) : Rows(count, width) {
        for (float& value : data) value = float(random.below(257) - 128) / 64;
    }
    Value from(int64_t row = 0) { return {&data[row * width], width, width, false}; }
    double at(int64_t row, int64_t col) const { return data[row * width + col]; }
};

inline void run(const Kernels& kernels, Operation operation, int count, int first = 0,
                std::vector<int32_t> pages = {}) {
    if (pages.empty()) pages.resize(count);
    Program program(kernels, {count, 0, 1, first + count, int64_t(pages.size())});
    program.append(std::move(operation), 0);
    program.run({{std::vector<int32_t>(count), first, pages, 0}}, 2, false);
}

}  // namespace anybit
