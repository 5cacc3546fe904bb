// Between the layout on disk (Parts), the layout in memory (Matrix) and plain floats.
#pragma once

#include "kernels/api.h"

namespace anybit {

// Writes spec's Matrix into `data`, which holds Matrix::bytes. See also pack_trellis.h.
void pack(const Spec& spec, const Parts& parts, uint8_t* data, int threads);

void unpack(const Matrix& matrix, const Parts& parts, int threads);

// out: [cols]
void dequantize_row(const Kernels& kernels, const Matrix& matrix, int64_t row, float* out);

// out: [count, cols]
void dequantize_rows(const Kernels& kernels, const Matrix& matrix, const int64_t* rows,
                     int64_t count, float* out, int threads);

}  // namespace anybit
