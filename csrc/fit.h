// Fits byte scales, and optionally tables and offsets, to a float matrix.
#pragma once

#include "kernels/api.h"

namespace anybit {

// Minimizes sum(importance[col] * error^2) in each row of weights[rows, cols], and fills `parts`.
// Rows are fitted alone, so the result is the same for any number of threads.
void fit(const Kernels& kernels, const Spec& spec, const float* weights, const float* importance,
         const Parts& parts, int threads);

}  // namespace anybit
