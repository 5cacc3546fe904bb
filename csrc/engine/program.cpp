#include "program.h"

#include <chrono>
#include <stdexcept>

namespace anybit {

void Program::check(const std::vector<Chunk>& chunks, int32_t least_token) const {
    const auto all_in = [](const std::vector<int32_t>& values, int32_t least, int64_t limit) {
        return std::all_of(values.begin(), values.end(),
                           [&](int32_t v) { return v >= least && v < limit; });
    };
    int64_t tokens = 0, outputs = 0;
    for (const Chunk& chunk : chunks) {
        const int64_t count = int64_t(chunk.tokens.size()), end = chunk.first_position + count;
        if (chunk.first_position < 0 || end > limits_.positions ||
            end > int64_t(chunk.pages.size()) * kPageTokens || chunk.outputs < 0 ||
            chunk.outputs > count || !all_in(chunk.tokens, least_token, limits_.vocabulary) ||
            !all_in(chunk.pages, 0, limits_.pages))
            throw std::invalid_argument("a chunk's tokens, positions or pages are out of range");
        tokens += count, outputs += chunk.outputs;
    }
    if (tokens > limits_.tokens || outputs > limits_.outputs)
        throw std::invalid_argument("the step is larger than the program's buffers");
}

std::vector<double> Program::run(const std::vector<Chunk>& chunks, int threads, bool timed,
                                 bool has_embeddings) {
    using Clock = std::chrono::steady_clock;
    check(chunks, has_embeddings ? kEmbedded : 0);
    if (last_ && !timed && last_->threads == threads && last_->can_repeat(chunks)) {
        last_->repeat(chunks);
        return {};
    }
    last_.reset();
    scratch_.reset();
    auto owner = std::make_unique<Step>(kernels_, chunks, threads, scratch_);
    Step& step = *owner;
    std::vector<double> seconds;
    auto start = Clock::now();
    for (size_t i = 0; i < operations_.size(); ++i) {
        const auto& [operation, section] = operations_[i];
        operation(step);
        if (!timed || (i + 1 < operations_.size() && operations_[i + 1].second == section))
            continue;
        step.flush();
        const auto now = Clock::now();
        seconds.resize(std::max(seconds.size(), size_t(section) + 1));
        seconds[section] += std::chrono::duration<double>(now - start).count();
        start = now;
    }
    step.finish();
    last_ = std::move(owner);
    return seconds;
}

}  // namespace anybit
