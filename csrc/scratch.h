// Working memory that is kept between calls.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace anybit {

class Scratch {
  public:
    // Uninitialized, and aligned to a cache line. It stays mapped until `reset`.
    template <class T>
    T* take(int64_t count) {
        const size_t lines = size_t(count) * sizeof(T) / sizeof(Line) + 1;
        if (used_ + lines > capacity_) {
            const size_t capacity = std::max(2 * capacity_, used_ + lines);
            chunks_.emplace_back(new Line[capacity]);
            capacity_ = capacity, used_ = 0;
        }
        used_ += lines;
        return reinterpret_cast<T*>(chunks_.back().get() + used_ - lines);
    }

    // Hands the same memory out again.
    void rewind() { used_ = 0; }

    // Also frees what it has outgrown.
    void reset() {
        rewind();
        if (chunks_.size() > 1) chunks_.erase(chunks_.begin(), chunks_.end() - 1);
    }

  private:
    struct alignas(64) Line {
        unsigned char bytes[64];
    };
    std::vector<std::unique_ptr<Line[]>> chunks_;
    size_t capacity_ = 0, used_ = 0;
};

}  // namespace anybit
