// fp16 without hardware support.
#pragma once

#include <cstdint>
#include <cstring>

namespace anybit {

// For finite values. Moving the bits up and rescaling handles subnormals too.
static inline float read_float16(const uint8_t* bytes) {
    const uint32_t half = bytes[0] | bytes[1] << 8;
    const uint32_t bits = (half & 0x8000) << 16 | (half & 0x7fff) << 13;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value * 0x1p112f;
}

// For values within fp16's range. Rounds to nearest, and ties to even.
static inline void write_float16(uint8_t* bytes, float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    const uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    uint32_t half = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    if (size < 113u << 23) {  // subnormal: the last bit of 0.5 is worth 2^-24, as fp16's then is
        const float shifted = 0.5f + (sign ? -value : value);
        std::memcpy(&half, &shifted, sizeof half);
    }
    bytes[0] = uint8_t(half), bytes[1] = uint8_t((half | sign) >> 8);
}

}  // namespace anybit
