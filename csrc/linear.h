// Cuts a product into tasks for the thread pool.
#pragma once

#include "kernels/api.h"

namespace anybit {

// y[tokens, rows] = x[tokens, cols] * matrix^T + bias. With `exact`, x is not rounded to int8.
void linear(const Kernels& kernels, const Matrix& matrix, const float* x, const float* bias,
            float* y, int64_t tokens, bool exact, int threads);

}  // namespace anybit
