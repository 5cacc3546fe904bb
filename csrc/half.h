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

}  // namespace anybit
