// Which instruction sets this binary holds, and which of them this CPU runs.
#pragma once

#include <vector>

#include "kernels/api.h"

namespace anybit {

struct InstructionSet {
    const char* name;
    const Kernels* kernels;
    bool supported;
};

// From slowest to fastest.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace anybit
