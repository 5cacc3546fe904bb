// Memory that a thread keeps between calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace anybit {

// Uninitialized, aligned to a cache line, and kept between uses.
class Scratch {
  public:
    // Drops the contents when it has to grow.
    template <class T>
    T* reserve(int64_t count) {
        const size_t bytes = size_t(count) * sizeof(T);
        if (bytes > capacity_) {
            capacity_ = 0;
            lines_.reset();
            lines_.reset(new Line[bytes / sizeof(Line) + 1]);
            capacity_ = bytes;
        }
        return reinterpret_cast<T*>(lines_.get());
    }

  private:
    struct alignas(64) Line {
        unsigned char bytes[64];
    };
    std::unique_ptr<Line[]> lines_;
    size_t capacity_ = 0;
};

}  // namespace anybit
