#include "pack.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "bitstream.h"
#include "half.h"
#include "kernels/tile.h"
#include "linear.h"
#include "threads.h"

namespace anybit {

namespace {

// Calls visit(at, shift, width, position, half) for each 16 bytes of a block that hold bits of this
// row.
template <int Bits, class Visit>
void for_each_plane(int row, Visit&& visit) {
    constexpr int kLow = Bits == 8 ? 8 : Bits >= 4 ? 4 : Bits, kHigh = Bits - kLow;
    for (int half = 0; half < 2; ++half) {
        const int vector = 2 * (row % 4) + half, lane = row / 4 * 16;
        if constexpr (Bits == 3) {
            if (vector < 6) visit(vector / 2 * kLineBytes + lane, 4 * half, 3, 0, half);
            for (int bit = 0; vector >= 6 && bit < 3; ++bit)
                visit(bit * kLineBytes + lane, 4 * half + 3, 1, bit, half);
            continue;
        }
        visit(vector * kLow / 8 * kLineBytes + lane, vector * kLow % 8, kLow, 0, half);
        if (kHigh)
            visit((kLow + vector * kHigh / 8) * kLineBytes + lane, vector * kHigh % 8, kHigh, kLow,
                  half);
    }
}

// Copies the `width` bits at bit `from` of 16 bytes to bit `to` of 16 others, which hold zeros
// there.
void move_bits(const uint8_t* source, int from, uint8_t* target, int to, int width) {
    const uint64_t mask = ((1u << width) - 1) * 0x0101010101010101ull;
    uint64_t in[2], out[2];
    std::memcpy(in, source, sizeof in);
    std::memcpy(out, target, sizeof out);
    for (int i = 0; i < 2; ++i) out[i] |= (in[i] >> from & mask) << to;
    std::memcpy(target, out, sizeof out);
}

template <int Bits>
void scatter_codes(const uint8_t* codes, int row, uint8_t* block) {
    if constexpr (Bits == 2) {
        for (int line = 0; line < 2; ++line) {
            uint32_t word = 0;
            for (int v = 0; v < 4; ++v)
                word |= uint32_t(four_bytes(codes + 16 * line + 4 * v)) << 2 * v;
            std::memcpy(block + line * kLineBytes + 4 * row, &word, sizeof word);
        }
        return;
    }
    for_each_plane<Bits>(row, [&](int at, int shift, int width, int position, int half) {
        move_bits(codes + 16 * half, position, block + at, shift, width);
    });
}

template <int Bits>
void gather_codes(const uint8_t* block, int row, uint8_t* codes) {
    if constexpr (Bits == 2) {
        for (int v = 0; v < kSteps; ++v) {
            const uint32_t line = four_bytes(block + v / 4 * kLineBytes + 4 * row);
            const uint32_t word = line >> v % 4 * 2 & 0x03030303;
            std::memcpy(codes + 4 * v, &word, sizeof word);
        }
        return;
    }
    std::memset(codes, 0, kBlockCols);
    for_each_plane<Bits>(row, [&](int at, int shift, int width, int position, int half) {
        move_bits(block + at, shift, codes + 16 * half, position, width);
    });
}

// Where a row's 16 bytes lie among four lines: its table, or its 4-bit codes.
int lane_at(int row) { return row % 4 * kLineBytes + row / 4 * kTableEntries; }

int table_at(int bits, int row) { return bits == 2 ? 4 * row : lane_at(row); }

void set_entry(uint8_t* tables, int bits, int row, int code, int value) {
    tables[table_at(bits, row) + code] = uint8_t(value);
    if (bits == 2)
        tables[kLineBytes + row / 4 * kTableEntries + 4 * code + row % 4] = uint8_t(value);
}

// Calls visit(place in the tile, place in the parts, bytes) for each scale and offset of a row.
template <class Visit>
void for_each_factor(const Matrix& m, const Parts& parts, int64_t row, Visit&& visit) {
    const int place = int(row % kTileRows);
    const auto groups = [&](auto size, int64_t section, void* part) {
        uint8_t* values = static_cast<uint8_t*>(part) + row * m.groups * size;
        for (int64_t g = 0, count = m.groups; g < count; ++g)
            visit(section + (g * kTileRows + place) * size, values + g * size, size);
    };
    const auto terms = [&](int64_t section, void* part) {
        if (m.scale_type == ScaleType::kFloat16)
            groups(Constant<2>{}, section, part);
        else
            groups(Constant<1>{}, section, part);
    };
    terms(m.scales_at, parts.scales);
    if (parts.row_scales) visit(m.row_scales_at + place * 4, parts.row_scales + row, 4);
    if (m.has_offsets) {
        terms(m.offsets_at, parts.offsets);
        visit(m.row_offsets_at + place * 4, parts.row_offsets + row, 4);
    }
}

// The unit that rounds a float table to 7 bits with the least error: none, for E2M1.
float best_step(const float* table, int entries) {
    float top = 0;
    for (int i = 0; i < entries; ++i) top = std::max(top, std::fabs(table[i]));
    float best = 1, least = INFINITY;
    for (int eighths = 63 * 8; eighths >= 32 * 8 && top > 0; --eighths) {
        const float step = top * 8 / float(eighths);
        float error = 0;
        for (int i = 0; i < entries; ++i) {
            const float miss = std::rint(table[i] / step) * step - table[i];
            error += miss * miss;
        }
        if (error < least) least = error, best = step;
    }
    return best;
}

Header make_header(const Matrix& m, const Parts& parts) {
    Header header{};
    header.table_step = 1;
    if (m.bits > 4 || m.table_type == TableType::kPerRow) return header;
    const int entries = 1 << m.bits;
    for (int i = 0; i < entries; ++i)
        header.float_table[i] = m.table_type == TableType::kFloat
                                    ? static_cast<const float*>(parts.table)[i]
                                    : float(i - entries / 2);
    if (m.table_type == TableType::kFloat)
        header.table_step = best_step(header.float_table, entries);
    for (int row = 0; row < kTileRows; ++row)
        for (int i = 0; i < entries; ++i) {
            const int entry = int(std::rint(header.float_table[i] / header.table_step));
            set_entry(header.tables, m.bits, row, i, entry + kTableBias);
            set_entry(header.identity_tables, m.bits, row, i, i);
        }
    return header;
}

// `read_codes` and `scatter_codes` in one go for the usual width, since loading waits on this.
void regroup_nibbles(const uint8_t* stream, uint8_t* lane) {
    using Bytes = uint8_t __attribute__((vector_size(8)));
    using Pairs = uint16_t __attribute__((vector_size(16)));
    Bytes halves[2];
    std::memcpy(halves, stream, sizeof halves);
    const Pairs low = __builtin_convertvector(halves[0], Pairs),
                high = __builtin_convertvector(halves[1], Pairs);
    const Pairs pairs = ((low | low << 4) & 0x0f0f) | ((high | high << 4) & 0x0f0f) << 4;
    std::memcpy(lane, &pairs, sizeof pairs);
}

template <int Bits>
void pack_row(const Matrix& m, const Parts& parts, int64_t row, uint8_t* tile) {
    const int place = int(row % kTileRows);
    const float one = 1;
    std::memcpy(tile + m.row_scales_at + place * sizeof one, &one, sizeof one);
    for_each_factor(m, parts, row, [&](int64_t at, const void* part, int size) {
        std::memcpy(tile + at, part, size);
    });
    if (m.table_type == TableType::kPerRow)
        for (int i = 0; i < 1 << Bits; ++i)
            set_entry(tile, Bits, place, i,
                      static_cast<const int8_t*>(parts.table)[(row << Bits) + i] + kTableBias);
    const uint8_t* stream = parts.codes + row * m.blocks * 4 * Bits;
    uint8_t* blocks = tile + m.codes_at;
    for (int64_t block = 0, count = m.blocks; block < count; ++block) {
        if constexpr (Bits == 4) {
            regroup_nibbles(stream + block * 16, blocks + block * 4 * kLineBytes + lane_at(place));
        } else {
            uint8_t codes[kBlockCols];
            read_codes<Bits>(stream + block * 4 * Bits, codes);
            scatter_codes<Bits>(codes, place, blocks + block * Bits * kLineBytes);
        }
    }
}

template <int Bits>
void unpack_row(const Matrix& m, const Parts& parts, int64_t row) {
    const uint8_t* tile = tile_of(m, row / kTileRows);
    const int place = int(row % kTileRows);
    for_each_factor(m, parts, row,
                    [&](int64_t at, void* part, int size) { std::memcpy(part, tile + at, size); });
    if (m.table_type == TableType::kPerRow)
        for (int i = 0; i < 1 << Bits; ++i)
            static_cast<int8_t*>(parts.table)[(row << Bits) + i] =
                int8_t(tile[table_at(Bits, place) + i] - kTableBias);
    for (int64_t block = 0; block < m.blocks; ++block) {
        uint8_t codes[kBlockCols];
        gather_codes<Bits>(tile + m.codes_at + block * m.block_bytes, place, codes);
        write_codes<Bits>(codes, parts.codes + (row * m.blocks + block) * 4 * Bits);
    }
}

float scale_of(const Matrix& m, const uint8_t* tile, int64_t group, int place) {
    const uint8_t* scales = tile + m.scales_at + group * m.scale_stride;
    if (m.scale_type == ScaleType::kInt8) return int8_t(scales[place]);
    if (m.scale_type == ScaleType::kFloat16) return read_float16(scales + 2 * place);
    return std::ldexp(1.0f, scales[place] - 127);
}

float offset_of(const Matrix& m, const uint8_t* tile, int64_t group, int place) {
    const uint8_t* offsets = tile + m.offsets_at + group * m.scale_stride;
    if (m.scale_type == ScaleType::kInt8) return int8_t(offsets[place]);
    return read_float16(offsets + 2 * place) * scale_of(m, tile, group, place);
}

template <int Bits>
void dequantize_with(const Matrix& m, int64_t row, float* out) {
    const uint8_t* tile = tile_of(m, row / kTileRows);
    const int place = int(row % kTileRows);
    const float row_scale = reinterpret_cast<const float*>(tile + m.row_scales_at)[place];
    const float row_offset =
        m.has_offsets ? reinterpret_cast<const float*>(tile + m.row_offsets_at)[place] : 0;
    float table[kTableEntries];
    for (int i = 0; Bits <= 4 && i < 1 << Bits; ++i)
        table[i] = m.table_type == TableType::kPerRow
                       ? float(tile[table_at(Bits, place) + i] - kTableBias)
                       : header_of(m).float_table[i];
    for (int64_t block = 0; block < m.blocks; ++block) {
        const int64_t group = block >> m.group_shift;
        const float scale = scale_of(m, tile, group, place) * row_scale;
        const float offset = m.has_offsets ? offset_of(m, tile, group, place) * row_offset : 0;
        uint8_t codes[kBlockCols];
        gather_codes<Bits>(tile + m.codes_at + block * m.block_bytes, place, codes);
        const int cols = int(std::min<int64_t>(kBlockCols, m.cols - block * kBlockCols));
        for (int col = 0; col < cols; ++col) {
            const float entry =
                Bits <= 4 ? table[codes[col]] : float(codes[col] - (1 << (Bits - 1)));
            out[block * kBlockCols + col] = entry * scale + offset;
        }
    }
}

// Calls visit(row) for each row of a tile that exists.
template <class Visit>
void for_each_row(int64_t rows, int64_t tile, Visit&& visit) {
    for (int64_t row = tile * kTileRows; row < std::min(rows, (tile + 1) * kTileRows); ++row)
        visit(row);
}

}  // namespace

void pack(const Spec& spec, const Parts& parts, uint8_t* data, int threads) {
    const Matrix m = describe(spec, data);
    const Header header = make_header(m, parts);
    std::memcpy(data, &header, sizeof header);
    const auto pack_tile = [&](int64_t index) {
        uint8_t* tile = data + sizeof header + index * m.tile_bytes;
        const bool overwrites_codes = m.bits == 4 && (index + 1) * kTileRows <= m.rows;
        std::memset(tile, 0, overwrites_codes ? m.codes_at : m.tile_bytes);
        specialize_bits(m, [&](auto bits) {
            constexpr int kBits = bits;
            for_each_row(m.rows, index, [&](int64_t row) { pack_row<kBits>(m, parts, row, tile); });
        });
    };
    run_phases({{m.tiles, pack_tile}}, threads);
}

void unpack(const Matrix& m, const Parts& parts, int threads) {
    if (m.table_type == TableType::kFloat)
        std::memcpy(parts.table, header_of(m).float_table, sizeof(float) << m.bits);
    const auto unpack_tile = [&](int64_t index) {
        specialize_bits(m, [&](auto bits) {
            constexpr int kBits = bits;
            for_each_row(m.rows, index, [&](int64_t row) { unpack_row<kBits>(m, parts, row); });
        });
    };
    run_phases({{m.tiles, unpack_tile}}, threads);
}

void dequantize_row(const Kernels& kernels, const Matrix& m, int64_t row, float* out) {
    if (is_trellis(m))
        kernels.trellis.dequantize_row(m, row, rotation_work(m), out);
    else
        specialize_bits(m, [&](auto bits) {
            constexpr int kBits = bits;
            dequantize_with<kBits>(m, row, out);
        });
    if (!m.order) return;
    const std::vector<float> stored(out, out + m.cols);
    for (int64_t col = 0; col < m.cols; ++col) out[m.order[col]] = stored[col];
}

void dequantize_rows(const Kernels& kernels, const Matrix& m, const int64_t* rows, int64_t count,
                     float* out, int threads) {
    const auto dequantize_some = [&](int64_t task) {
        for_each_row(count, task,
                     [&](int64_t i) { dequantize_row(kernels, m, rows[i], out + i * m.cols); });
    };
    run_phases({{(count + kTileRows - 1) / kTileRows, dequantize_some}},
               count > kTileRows ? threads : 1);
}

}  // namespace anybit
