#include "pack_trellis.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "bitstream.h"
#include "half.h"
#include "kernels/trellis/tile.h"
#include "threads.h"

namespace anybit {

namespace {

// The same byte of one row's word in kRun blocks, and so eight segments of each.
using Bytes = uint32_t __attribute__((vector_size(16)));
constexpr int kRun = sizeof(Bytes);

// As much of an instruction set's traits as `follow_path` and `read_nibbles` need.
struct Run {
    using V = Bytes;

    static V load(const void* p) {
        V v;
        std::memcpy(&v, p, sizeof v);
        return v;
    }
    static V splat8(int byte) { return V{} + uint32_t(byte) * 0x01010101; }
    static V bit_and(V a, V b) { return a & b; }
    static V bit_xor(V a, V b) { return a ^ b; }
    template <int N>
    static V shift_left(V v) {
        return v << N;
    }
    template <int N>
    static V shift_right(V v) {
        return v >> N;
    }
};

// Bit 0 of each nibble.
constexpr uint32_t kNibbleOnes = 0x11111111;
constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

// Moves bits up, or down for a negative distance.
ANYBIT_INLINE Bytes moved(Bytes v, int distance) {
    return distance < 0 ? v >> -distance : v << distance;
}

ANYBIT_INLINE Bytes rotate_nibbles(Bytes v, int left) {
    const uint32_t low = ((1u << left) - 1) * kNibbleOnes;
    return (v << left & ~low) | (v >> (4 - left) & low);
}

// All ones in nibble q where segment 4q + word has its bit set.
ANYBIT_INLINE Bytes spread_bits(Bytes plane, int word) {
    const Bytes bits = plane >> word & kNibbleOnes;
    return (bits << 4) - bits;
}

// Eight segments' codes. Nibble q of nibbles[k][j] has bits 4k and up of segment 4q + j.
struct Codes {
    Bytes nibbles[2][4] = {};

    // `codes` has a byte for each, and points at the first segment's.
    ANYBIT_INLINE void read(const uint8_t* codes, int64_t blocks) {
        unroll<4>([&](int j) ANYBIT_LAMBDA {
            const Bytes low = Run::load(codes + j * blocks),
                        high = Run::load(codes + (j + 4) * blocks);
            nibbles[0][j] = (low & kLowNibbles) | (high & kLowNibbles) << 4;
            nibbles[1][j] = (low >> 4 & kLowNibbles) | (high & ~kLowNibbles);
        });
    }
    ANYBIT_INLINE void write(uint8_t* codes, int64_t blocks, int count) const {
        unroll<8>([&](int s) ANYBIT_LAMBDA {
            const Bytes values = (nibbles[0][s % 4] >> s / 4 * 4 & kLowNibbles) |
                                 (nibbles[1][s % 4] >> s / 4 * 4 & kLowNibbles) << 4;
            std::memcpy(codes + s * blocks, &values, count);
        });
    }

    // Bit s is segment s's.
    ANYBIT_INLINE Bytes plane(int bit) const {
        Bytes out{};
        unroll<4>([&](int j) ANYBIT_LAMBDA {
            out |= moved(nibbles[bit / 4][j] & kNibbleOnes << bit % 4, j - bit % 4);
        });
        return out;
    }
    ANYBIT_INLINE void add_plane(int bit, Bytes plane) {
        unroll<4>([&](int j) ANYBIT_LAMBDA {
            nibbles[bit / 4][j] |= moved(plane & kNibbleOnes << j, bit % 4 - j);
        });
    }
};

// Up to 3 bits: where in its nibble word j has the lowest free bit.
constexpr int free_bit(int bits, int word) {
    return (word < 2 ? 2 : 0) + (bits == 2 ? word % 2 : 0);
}

// The inverse of `read_nibbles`.
template <int Bits>
ANYBIT_INLINE void encode_block(const Codes& codes, const uint8_t* path, Bytes* lines) {
    lines[0] = Run::load(path);
    const auto outputs = follow_path<Run, Bits>(path, 1);
    if constexpr (Bits < 4) {
        unroll<4>([&](int j) ANYBIT_LAMBDA {
            const int at = free_bit(Bits, j);
            const uint32_t mask = ((1u << (Bits - 1)) - 1) * kNibbleOnes << at;
            lines[Bits == 2 ? 1 : 1 + j % 2] |=
                (moved(codes.nibbles[0][j], at - 1) ^ outputs.base[j % 2]) & mask;
        });
    } else {
        Bytes free[4], all{};
        unroll<4>([&](int j) ANYBIT_LAMBDA {
            const Bytes wanted =
                rotate_nibbles(codes.nibbles[0][j] ^ spread_bits(outputs.z0, j), j);
            free[j] = (wanted ^ outputs.base[0]) & ~(kNibbleOnes << j);
            all ^= free[j];
        });
        unroll<3>([&](int j) ANYBIT_LAMBDA { lines[1 + j] = free[j] | (all & kNibbleOnes << j); });
        for (int bit = 4; bit < Bits; ++bit) lines[bit] = codes.plane(bit) ^ outputs.z0;
    }
}

template <int Bits>
ANYBIT_INLINE Codes decode_block(const uint8_t* block, const uint8_t* path) {
    const auto outputs = follow_path<Run, Bits>(path, 1);
    Codes codes;
    unroll<4>([&](auto word) ANYBIT_LAMBDA {
        constexpr int kWord = word;
        Bytes nibbles = read_nibbles<Run, Bits, kWord>(block, outputs);
        if constexpr (Bits < 4)
            nibbles = moved(nibbles, 1 - free_bit(Bits, kWord)) & ((1 << Bits) - 1) * kNibbleOnes;
        else
            nibbles = rotate_nibbles(nibbles, (4 - kWord) % 4) ^ spread_bits(outputs.z0, kWord);
        codes.nibbles[0][kWord] = nibbles & ~kNibbleOnes;
    });
    codes.add_plane(0, Run::load(path));
    for (int bit = 4; bit < Bits; ++bit)
        codes.add_plane(bit, Run::load(block + bit * kLineBytes) ^ outputs.z0);
    return codes;
}

// Within each 32-bit element, byte j of the i-th becomes byte i of the j-th.
ANYBIT_INLINE void transpose_bytes(Bytes& a, Bytes& b, Bytes& c, Bytes& d) {
    const auto swap = [](Bytes& low, Bytes& high, int distance, uint32_t mask) ANYBIT_LAMBDA {
        const Bytes difference = (low >> distance ^ high) & mask;
        low ^= difference << distance, high ^= difference;
    };
    swap(a, b, 8, 0x00ff00ff), swap(c, d, 8, 0x00ff00ff);
    swap(a, c, 16, 0xffff), swap(b, d, 16, 0xffff);
}

// Where no code straddles two bytes, compilers vectorize one loop over the whole row.
template <int Bits>
void read_row(const uint8_t* __restrict stream, int64_t blocks, uint8_t* __restrict codes) {
    if constexpr (8 % Bits == 0) {
        for (int64_t i = 0; i < blocks * 4 * Bits; ++i)
            for (int k = 0; k < 8 / Bits; ++k)
                codes[i * (8 / Bits) + k] = stream[i] >> k * Bits & ((1 << Bits) - 1);
    } else {
        for (int64_t t = 0; t < blocks; ++t)
            read_codes<Bits>(stream + t * 4 * Bits, codes + t * kBlockCols);
    }
}

// One row on its way, as a byte for each code. It has a run of zeros at each end.
class Row {
  public:
    explicit Row(const Matrix& m)
        : blocks_(m.blocks),
          codes_(blocks_ * kBlockCols + 2 * kRun),
          paths_(4 * (blocks_ + 2 * kRun)) {}

    // `words` is the row's in the tile's first line.
    template <int Bits>
    void pack(const uint8_t* stream, uint8_t* words) {
        const int64_t blocks = blocks_;
        read_row<Bits>(stream, blocks, codes(0));
        gather_paths();
        for (int64_t first = 0; first < blocks; first += kRun) {
            Bytes lines[4][Bits] = {};
            for (int byte = 0; byte < 4; ++byte) {
                Codes own;
                own.read(codes(byte) + first, blocks);
                encode_block<Bits>(own, path(byte) + first, lines[byte]);
            }
            unroll<Bits>([&](int i) ANYBIT_LAMBDA {
                transpose_bytes(lines[0][i], lines[1][i], lines[2][i], lines[3][i]);
            });
            for (int t = 0; t < std::min<int64_t>(kRun, blocks - first); ++t)
                for (int line = 0; line < Bits; ++line, words += kLineBytes)
                    std::memcpy(words, reinterpret_cast<uint8_t*>(&lines[t % 4][line]) + t / 4 * 4,
                                4);
        }
    }

    template <int Bits>
    void unpack(const uint8_t* words, uint8_t* stream) {
        const int64_t blocks = blocks_;
        for (int byte = 0; byte < 4; ++byte)
            for (int64_t t = 0; t < blocks; ++t)
                path(byte)[t] = words[t * Bits * kLineBytes + byte];
        // The path's bits alone, from which each segment gets the end of the one before.
        for_each_run([&](int byte, int64_t first, int count) {
            Codes own;
            own.add_plane(0, Run::load(path(byte) + first));
            own.write(codes(byte) + first, blocks, count);
        });
        gather_paths();
        for_each_run([&](int byte, int64_t first, int count) {
            uint8_t lines[Bits][kLineBytes] = {};
            for (int t = 0; t < count; ++t)
                for (int line = 1; line < Bits; ++line)
                    lines[line][t] = words[((first + t) * Bits + line) * kLineBytes + byte];
            decode_block<Bits>(lines[0], path(byte) + first)
                .write(codes(byte) + first, blocks, count);
        });
        for (int64_t t = 0; t < blocks; ++t)
            write_codes<Bits>(codes(0) + t * kBlockCols, stream + t * 4 * Bits);
    }

  private:
    // Of the eight segments in that byte of a word. What precedes a path is the segments' before.
    uint8_t* codes(int byte) { return &codes_[kRun + segment_of(0, byte) * blocks_]; }
    uint8_t* path(int byte) { return &paths_[kRun + byte * (blocks_ + 2 * kRun)]; }

    template <class Visit>
    void for_each_run(Visit&& visit) {
        for (int64_t first = 0; first < blocks_; first += kRun)
            for (int byte = 0; byte < 4; ++byte)
                visit(byte, first, int(std::min<int64_t>(kRun, blocks_ - first)));
    }

    void gather_paths() {
        for (int byte = 0; byte < 4; ++byte)
            for (int64_t first = -kRun; first < blocks_; first += kRun) {
                Codes own;
                own.read(codes(byte) + first, blocks_);
                const Bytes plane = own.plane(0);
                std::memcpy(path(byte) + first, &plane, sizeof plane);
            }
    }

    int64_t blocks_;
    std::vector<uint8_t> codes_, paths_;
};

// Calls visit(a Row to use, row, its scale, its words) for each row of a tile that exists.
template <class Byte, class Visit>
void for_each_row(const Matrix& m, int64_t index, Byte* tile, Visit&& visit) {
    Row buffer(m);
    for (int64_t place = 0, row = index * kTileRows; place < kTileRows && row < m.rows;
         ++place, ++row)
        visit(buffer, row, tile + m.row_scales_at + 4 * place, tile + m.codes_at + 4 * place);
}

// The level that `shuffle_levels` must find for a nibble of that word.
int level_for(int bits, const int* levels, int word, int quarter, int nibble) {
    if (bits < 4) {
        const int free = nibble >> free_bit(bits, word) & ((1 << (bits - 1)) - 1);
        return levels[free << 2 | (nibble >> (word < 2 ? 0 : 2) & 3)];
    }
    // Negated, since it is inverted where z0 is clear.
    const int index = quarter << 4 | ((nibble | nibble << 4) >> word & 15);
    return -levels[2 * (index & ((1 << bits) - 1))];
}

TrellisTables make_tables(const Matrix& m, const int* levels) {
    TrellisTables tables;
    const auto byte = [&](int level) { return uint8_t((level - 1) / 2 + m.code_bias); };
    for (int word = 0; word < 4; ++word)
        for (int index = 0; index < 4 * kTableEntries; ++index) {
            const int upper = index / kTableEntries, nibble = index % kTableEntries;
            const int level = level_for(m.bits, levels, word, upper, nibble);
            // For `permute_levels` at 4 and 5 bits, one of the upper two is z0.
            const bool is_clear =
                (m.bits == 4 || m.bits == 5) && !(upper >> (m.bits == 5 || word % 2) & 1);
            tables.by_quarter[word][upper][nibble] = byte(level);
            tables.whole[word][index] = byte(is_clear ? -level : level);
        }
    return tables;
}

void pack_header(const Matrix& m, const TrellisParts& parts, const int* levels, uint8_t* data) {
    std::memset(data, 0, m.tiles_at);
    const TrellisTables tables = make_tables(m, levels);
    std::memcpy(data, &tables, sizeof tables);
    std::memcpy(data + m.column_scales_at, parts.column_scales, 2 * m.cols);
    const int64_t runs = m.blocks * kBlockCols / m.hadamard_cols;
    const double pi = std::acos(-1.0), size = std::sqrt(2.0 / runs);
    float* cosines = reinterpret_cast<float*>(data + m.cosines_at);
    for (int64_t i = 0; i < runs; ++i)
        for (int64_t j = 0; j <= i; ++j)
            cosines[i * runs + j] = cosines[j * runs + i] =
                float(size * std::cos(pi * (i + 0.5) * (j + 0.5) / runs));
}

}  // namespace

void pack_trellis(const Spec& spec, const TrellisParts& parts, const int* levels, uint8_t* data,
                  int threads) {
    const Matrix m = describe(spec, data);
    pack_header(m, parts, levels, data);
    const auto pack_tile = [&](int64_t index) {
        uint8_t* tile = data + m.tiles_at + index * m.tile_bytes;
        if ((index + 1) * kTileRows > m.rows) std::memset(tile, 0, m.tile_bytes);
        for_each_row(m, index, tile, [&](Row& buffer, int64_t row, uint8_t* scale, uint8_t* words) {
            const float value = read_float16(parts.row_scales + 2 * row);
            std::memcpy(scale, &value, sizeof value);
            specialize_trellis_bits(m, [&](auto bits) {
                constexpr int kBits = bits;
                buffer.pack<kBits>(parts.codes + row * m.blocks * 4 * kBits, words);
            });
        });
    };
    run_phases({{m.tiles, pack_tile}}, threads);
}

void unpack_trellis(const Matrix& m, const TrellisParts& parts, int threads) {
    std::memcpy(parts.column_scales, m.data + m.column_scales_at, 2 * m.cols);
    const auto unpack_row = [&](Row& buffer, int64_t row, const uint8_t* scale,
                                const uint8_t* words) {
        write_float16(parts.row_scales + 2 * row, *reinterpret_cast<const float*>(scale));
        specialize_trellis_bits(m, [&](auto bits) {
            constexpr int kBits = bits;
            buffer.unpack<kBits>(words, parts.codes + row * m.blocks * 4 * kBits);
        });
    };
    run_phases(
        {{m.tiles, [&](int64_t index) { for_each_row(m, index, tile_of(m, index), unpack_row); }}},
        threads);
}

}  // namespace anybit
