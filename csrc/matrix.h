// The in-memory layout of a quantized matrix. It is private to the CPU backend and free to
// change: checkpoints hold the row-major layout of docs/format.md, which pack.cpp converts.
//
//   header | tile 0 | tile 1 | ...
//   tile:  tables | row scales | row offsets | scales | offsets | codes
//
// A tile holds 16 rows and is read front to back, as one stream. Its codes come in blocks of 32
// columns. A block is eight vectors of 64 codes: vector 2j + h holds columns 16h..16h+15 of rows
// j, 4+j, 8+j and 12+j, one row to each 128-bit lane. So one byte shuffle looks up four rows in
// their own tables, and transposing four vectors inside their lanes leaves the rows in order,
// whether a register takes one lane, two or four.
//
// Codes are split into planes of 8, 4, 2 or 1 bits (6 = 4 + 2). A plane of width w is w lines of
// 64 bytes, with vector v in line v * w / 8 at bit v * w % 8. Narrow codes are bound by their
// decoding, so two widths save instructions:
// - At 3 bits, vectors 0 to 5 take a nibble each. The nibbles' spare bits hold vectors 6 and 7.
// - At 2 bits, a lane has room for four rows' tables, so nothing is transposed: vector v holds
//   columns 4v..4v+3 of each row in turn. The tables' first line has a lane's row r and code c at
//   4r + c, and the second at 4c + r, so that a nibble's upper code needs no shift.
//
// A trellis matrix has blocks of the same size, which kernels/trellis/tile.h describes:
//
//   tables | column scales | the rotation's cosines | tile 0 | tile 1 | ...
//   tile:  row scales | codes
#pragma once

#include <cstdint>

namespace anybit {

enum class Element : int { kFloat32, kFloat16, kBFloat16, kInt8 };

constexpr int kTileRows = 16;
constexpr int kBlockCols = 32;
constexpr int kLineBytes = 64;
constexpr int kTableEntries = 16;
// Table entries are stored plus this, since x86 multiplies unsigned bytes by signed ones.
constexpr int kTableBias = 64;

enum class ScaleType : int { kInt8, kFloat16, kExponent };
enum class TableType : int { kEven, kPerRow, kFloat, kTrellis };

struct Spec {
    int64_t rows;
    int64_t cols;
    int bits;
    int group_size;  // 0 for a whole row
    TableType table_type;
    ScaleType scale_type;
    bool has_offsets;  // of the scales' type; in float16, they count in units of the group's scale
};

struct Header {
    uint8_t tables[kTileRows * kTableEntries];  // the shared integer table, once for each row
    uint8_t identity_tables[kTileRows * kTableEntries];
    float float_table[kTableEntries];
    float table_step;  // what one unit of `tables` is worth
    uint8_t padding[kLineBytes - sizeof(float)];
};

// A trellis matrix's levels, for each word of nibbles: by its two upper bits, and then the nibble.
struct TrellisTables {
    uint8_t by_quarter[4][4][kTableEntries];  // for `shuffle_levels`
    uint8_t whole[4][4 * kTableEntries];      // for `permute_levels`
};

// Plain data only: an inline method compiled for a high instruction set could reach a lower one.
struct Matrix : Spec {
    int64_t blocks, groups, tiles;
    int group_shift;  // block >> group_shift is its group
    int code_bias;    // what a looked-up byte exceeds its value by
    int64_t scale_stride, block_bytes;
    int64_t row_scales_at, row_offsets_at, scales_at, offsets_at, codes_at, tile_bytes;
    int64_t hadamard_cols;  // the largest power of two that divides the padded width
    int64_t column_scales_at, cosines_at, tiles_at, bytes;
    const uint8_t* data;
    const int32_t* order;  // the input that each stored column takes, or null for its own
};

Matrix describe(const Spec& spec, const void* data);

// The tensors of docs/format.md. Those that a format lacks are null.
struct Parts {
    uint8_t* codes;
    void* scales;
    float* row_scales;
    void* table;
    int8_t* offsets;  // or pairs of bytes, in float16
    float* row_offsets;
};

}  // namespace anybit
