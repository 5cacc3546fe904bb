// Between a trellis matrix's layout on disk and the one that kernels/trellis/tile.h describes.
#pragma once

#include "matrix.h"

namespace anybit {

// The tensors of docs/format.md.
struct TrellisParts {
    uint8_t* codes;
    uint8_t* row_scales;     // float16
    uint8_t* column_scales;  // bfloat16
};

// levels: [2 << bits], odd and antisymmetric, below twice Matrix::code_bias in size.
void pack_trellis(const Spec& spec, const TrellisParts& parts, const int* levels, uint8_t* data,
                  int threads);

void unpack_trellis(const Matrix& matrix, const TrellisParts& parts, int threads);

}  // namespace anybit
