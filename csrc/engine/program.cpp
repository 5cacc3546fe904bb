#include "program.h"

#include <chrono>
#include <stdexcept>

namespace anybit {

namespace {

bool all_in(const std::vector<int32_t>& values, int32_t least, int64_t limit) {
    return std::all_of(values.begin(), values.end(),
                       [&](int32_t v) { return v >= least && v < limit; });
}

bool is_in_range(const Chunk& chunk, const Limits& limits) {
    const int64_t count = int64_t(chunk.tokens.size()), end = chunk.first_position + count;
    const auto fits = [&](const std::vector<int32_t>& pages, int64_t limit) {
        return end <= int64_t(pages.size()) * kPageTokens && all_in(pages, 0, limit);
    };
    const auto is_slot = [&](int32_t slot) {
        return !limits.states || (slot >= 0 && slot < limits.states);
    };
    for (const auto& [after, slot] : chunk.saves)
        if (after < 1 || after > count || !is_slot(slot)) return false;
    for (const auto& axis : chunk.axis_positions)
        if (chunk.axis_positions.size() != 3 || int64_t(axis.size()) != count) return false;
    int32_t earliest = chunk.first_position;
    for (const auto& [low, high] : chunk.spans) {
        if (low < earliest || high <= low || high > end) return false;
        earliest = high;
    }
    return chunk.first_position >= 0 && end <= limits.positions && chunk.outputs >= 0 &&
           chunk.outputs <= count && fits(chunk.pages, limits.pages) &&
           (!limits.window_pages || fits(chunk.pages_for(true), limits.window_pages)) &&
           (chunk.source == kNoSlot || is_slot(chunk.source));
}

}  // namespace

void Program::check(const std::vector<Chunk>& chunks, int32_t least_token) const {
    int64_t tokens = 0, outputs = 0;
    for (const Chunk& chunk : chunks) {
        if (!is_in_range(chunk, limits_) || !all_in(chunk.tokens, least_token, limits_.vocabulary))
            throw std::invalid_argument("a chunk's tokens, positions or pages are out of range");
        tokens += int64_t(chunk.tokens.size()), outputs += chunk.outputs;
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
