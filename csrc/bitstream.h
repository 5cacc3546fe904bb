// One block's codes as checkpoints store them: a little-endian stream of `Bits` bits each.
#pragma once

#include <cstring>

#include "matrix.h"

namespace anybit {

template <int Bits>
void read_codes(const uint8_t* stream, uint8_t* codes) {
    if constexpr (8 % Bits == 0) {  // in a form that compilers vectorize
        for (int i = 0; i < 4 * Bits; ++i)
            for (int k = 0; k < 8 / Bits; ++k)
                codes[i * (8 / Bits) + k] = stream[i] >> k * Bits & ((1 << Bits) - 1);
    } else {
        for (int eight = 0; eight < 4; ++eight) {
            uint64_t word = 0;
            for (int i = 0; i < Bits; ++i) word |= uint64_t{stream[eight * Bits + i]} << 8 * i;
            // Spread eight fields to eight bytes by halving: 4 + 4, then 2 + 2, then 1 + 1.
            constexpr uint64_t kFour = (1ull << 4 * Bits) - 1;
            constexpr uint64_t kTwo = ((1ull << 2 * Bits) - 1) * 0x0000000100000001;
            constexpr uint64_t kOne = ((1ull << Bits) - 1) * 0x0001000100010001;
            word = (word & kFour) | (word >> 4 * Bits & kFour) << 32;
            word = (word & kTwo) | (word >> 2 * Bits & kTwo) << 16;
            word = (word & kOne) | (word >> Bits & kOne) << 8;
            std::memcpy(codes + 8 * eight, &word, sizeof word);
        }
    }
}

template <int Bits>
void write_codes(const uint8_t* codes, uint8_t* stream) {
    for (int eight = 0; eight < 4; ++eight) {
        uint64_t word = 0;
        for (int k = 0; k < 8; ++k) word |= uint64_t{codes[8 * eight + k]} << k * Bits;
        std::memcpy(stream + eight * Bits, &word, Bits);
    }
}

}  // namespace anybit
