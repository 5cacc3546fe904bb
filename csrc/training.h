// What only training needs.
#pragma once

#include "kernels/api.h"

namespace anybit {

// x[tokens, cols] = y[tokens, rows] * matrix, with y rounded to int8 and the weights to 7 bits.
void linear_transposed(const Kernels& kernels, const Matrix& matrix, const float* y, float* x,
                       int64_t tokens, int threads);

void adamw_step(const Kernels& kernels, const AdamW& step, int threads);

}  // namespace anybit
