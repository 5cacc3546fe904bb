// A captured model, replayed for each step.
#pragma once

#include "step.h"

namespace anybit {

// What the program's buffers and tables can hold.
struct Limits {
    int64_t tokens, outputs, vocabulary, positions, pages;
    int64_t window_pages = 0, states = 0;  // 0 where no operation uses them
};

class Program {
  public:
    Program(const Kernels& kernels, Limits limits) : kernels_(kernels), limits_(limits) {}
    Program(const Program&) = delete;

    void append(Operation operation, int section) {
        operations_.push_back({std::move(operation), section});
        last_.reset();
    }

    // With `timed`, it pauses between sections, and returns the seconds that each took.
    // Tokens may be kEmbedded only with `has_embeddings`.
    std::vector<double> run(const std::vector<Chunk>& chunks, int threads, bool timed,
                            bool has_embeddings = false);

  private:
    void check(const std::vector<Chunk>& chunks, int32_t least_token) const;

    const Kernels& kernels_;
    const Limits limits_;
    std::vector<std::pair<Operation, int>> operations_;
    Scratch scratch_;
    std::unique_ptr<Step> last_;
};

}  // namespace anybit
