#include "matrix.h"

namespace anybit {

namespace {

int64_t whole_lines(int64_t bytes) { return (bytes + kLineBytes - 1) / kLineBytes * kLineBytes; }

constexpr int64_t kRowFloats = kTileRows * sizeof(float);

void place_table_sections(Matrix& m) {
    while ((int64_t{kBlockCols} << m.group_shift) < (m.group_size ? m.group_size : m.cols))
        ++m.group_shift;
    m.groups = ((m.blocks - 1) >> m.group_shift) + 1;
    m.code_bias = m.bits <= 4 ? kTableBias : 1 << (m.bits - 1);
    m.scale_stride = kTileRows * (m.scale_type == ScaleType::kFloat16 ? 2 : 1);
    m.tiles_at = sizeof(Header);
    m.row_scales_at = m.table_type == TableType::kPerRow ? (m.bits == 2 ? 2 : 4) * kLineBytes : 0;
    m.row_offsets_at = m.row_scales_at + kRowFloats;
    m.scales_at = m.row_offsets_at + (m.has_offsets ? kRowFloats : 0);
    m.offsets_at = m.scales_at + m.groups * m.scale_stride;
    m.codes_at = whole_lines(m.offsets_at + (m.has_offsets ? m.groups * m.scale_stride : 0));
}

void place_trellis_sections(Matrix& m) {
    const int64_t width = m.blocks * kBlockCols;
    m.hadamard_cols = width & -width;
    const int64_t runs = width / m.hadamard_cols;
    m.code_bias = m.bits <= 4 ? kTableBias : 128;
    m.column_scales_at = sizeof(TrellisTables);
    m.cosines_at = m.column_scales_at + 2 * width;
    m.tiles_at = whole_lines(m.cosines_at + 4 * runs * runs);
    m.codes_at = kRowFloats;
}

}  // namespace

Matrix describe(const Spec& spec, const void* data) {
    Matrix m{};
    static_cast<Spec&>(m) = spec;
    m.data = static_cast<const uint8_t*>(data);
    m.blocks = (m.cols + kBlockCols - 1) / kBlockCols;
    m.tiles = (m.rows + kTileRows - 1) / kTileRows;
    m.block_bytes = m.bits * kLineBytes;
    (m.table_type == TableType::kTrellis ? place_trellis_sections : place_table_sections)(m);
    m.tile_bytes = m.codes_at + m.blocks * m.block_bytes;
    m.bytes = m.tiles_at + m.tiles * m.tile_bytes;
    return m;
}

}  // namespace anybit
