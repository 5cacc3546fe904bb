// Cuts attention into tasks: a run of one sequence's tokens, one KV head, and some segments.
#include "attention.h"

#include <algorithm>

namespace anybit {

namespace {

// A task takes about this many queries, so that each segment is read once for all of them.
constexpr int kTaskQueries = 48;

int padded(int head_dim) { return (head_dim + 15) / 16 * 16; }

struct Span {
    int32_t first_row, tokens;
    int32_t first_segment, end_segment;
    // Where a span that is split by segment leaves its states: [KV head][segment][query].
    float* partials;
    int64_t end_task;
};

class Attention {
  public:
    Attention(const AttentionSpec& spec, Value queries, Value keys, Value values, Value out,
              Step& step)
        : spec_(spec),
          queries_(queries),
          keys_(keys),
          values_(values),
          out_(out),
          step_(step),
          group_(spec.heads / spec.kv_heads),
          width_(padded(spec.head_dim)),
          state_size_(width_ + kStateExtra) {
        const int32_t most = std::max(1, kTaskQueries / group_);
        int32_t row = 0;
        for (const Chunk& chunk : step.chunks)
            for (int32_t done = 0, size = int32_t(chunk.tokens.size()); done < size;) {
                const int32_t tokens = std::min(most, size - done),
                              position = chunk.first_position + done;
                const int32_t first = std::max(0, position + 1 - spec.window) / kSegmentTokens;
                spans_.push_back(
                    {row, tokens, first, (position + tokens - 1) / kSegmentTokens + 1, nullptr, 0});
                row += tokens, done += tokens;
            }
        // Decoding has too few spans to fill the threads evenly, so those are split by segment.
        const bool few = int64_t(spans_.size()) * spec.kv_heads < 8 * step.threads;
        for (Span& span : spans_) {
            const int64_t segments = span.end_segment - span.first_segment;
            if (few && segments > 1) {
                span.partials =
                    step.scratch.take<float>(segments * spec.heads * span.tokens * state_size_);
                merges_ = int64_t(spans_.size()) * spec.kv_heads;
            }
            span.end_task = tasks_ += spec.kv_heads * (span.partials ? segments : 1);
        }
    }

    int64_t tasks() const { return tasks_; }
    int64_t merges() const { return merges_; }

    void store(int64_t row) const {
        float key[kMaxHeadDim], value[kMaxHeadDim];
        for (int head = 0; head < spec_.kv_heads; ++head) {
            copy_head(keys_.row(row), head, 1, key);
            copy_head(values_.row(row), head, 1, value);
            step_.kernels.attention.store_position(cache_of(row, head), step_.positions[row], key,
                                                   value);
        }
    }

    void attend(int64_t task) const {
        const auto span = std::upper_bound(spans_.begin(), spans_.end(), task,
                                           [](int64_t t, const Span& s) { return t < s.end_task; });
        if (span != spans_.begin()) task -= span[-1].end_task;
        const int head = int(task % spec_.kv_heads), count = span->tokens * group_;

        thread_local Scratch scratch;
        scratch.reset();
        float* queries = scratch.take<float>(count * width_);
        int32_t* positions = scratch.take<int32_t>(count);
        for (int q = 0; q < count; ++q) {
            const int64_t row = span->first_row + q / group_;
            copy_head(queries_.row(row), head * group_ + q % group_, spec_.scale,
                      queries + q * width_);
            positions[q] = step_.positions[row];
        }
        const auto attend_to = [&](int32_t segment, float* states) {
            const HeadCache cache = cache_of(span->first_row, head);
            for (int q = 0; q < count; q += kMaxQueries) {
                const Queries some{
                    queries + q * width_, positions + q, std::min(kMaxQueries, count - q),
                    spec_.window,         spec_.softcap, q == 0};
                step_.kernels.attention.attend(cache, some, segment, states + q * state_size_);
            }
        };
        if (span->partials) {
            const int32_t segment = span->first_segment + int32_t(task / spec_.kv_heads);
            return attend_to(segment, partials_of(*span, head, segment));
        }
        float* totals = scratch.take<float>(2 * count * state_size_);
        attend_to(span->first_segment, totals);
        finish(*span, head, totals, [&](int32_t segment) {
            attend_to(segment, totals + count * state_size_);
            return totals + count * state_size_;
        });
    }

    void merge(int64_t task) const {
        const Span& span = spans_[task / spec_.kv_heads];
        const int head = int(task % spec_.kv_heads);
        if (span.partials)
            finish(span, head, partials_of(span, head, span.first_segment),
                   [&](int32_t segment) { return partials_of(span, head, segment); });
    }

  private:
    void copy_head(const float* row, int head, float scale, float* out) const {
        for (int i = 0; i < spec_.head_dim; ++i) out[i] = row[head * spec_.head_dim + i] * scale;
        std::fill(out + spec_.head_dim, out + width_, 0.0f);
    }

    HeadCache cache_of(int64_t row, int head) const {
        return {spec_.cache + head * head_page_bytes(spec_.head_dim, spec_.element),
                step_.chunks[step_.chunk_of[row]].pages.data(), spec_.page_stride, width_,
                spec_.element};
    }

    float* partials_of(const Span& span, int head, int32_t segment) const {
        const int64_t index =
            int64_t{head} * (span.end_segment - span.first_segment) + segment - span.first_segment;
        return span.partials + index * span.tokens * group_ * state_size_;
    }

    // Merges the later segments into `totals`, which holds the first, and writes the result.
    template <class StatesOf>
    void finish(const Span& span, int head, float* totals, StatesOf states_of) const {
        const int count = span.tokens * group_;
        for (int32_t segment = span.first_segment + 1; segment < span.end_segment; ++segment) {
            const float* states = states_of(segment);
            for (int q = 0; q < count; ++q)
                step_.kernels.attention.merge_state(totals + q * state_size_,
                                                    states + q * state_size_, width_);
        }
        for (int q = 0; q < count; ++q) {
            const float* state = totals + q * state_size_;
            float* y = out_.row(span.first_row + q / group_) +
                       (head * group_ + q % group_) * spec_.head_dim;
            const float inverse = 1 / state[width_ + 1];
            for (int i = 0; i < spec_.head_dim; ++i) y[i] = state[i] * inverse;
        }
    }

    const AttentionSpec spec_;
    const Value queries_, keys_, values_, out_;
    const Step& step_;
    const int group_, width_, state_size_;
    std::vector<Span> spans_;
    int64_t tasks_ = 0, merges_ = 0;
};

}  // namespace

int64_t head_page_bytes(int head_dim, Element element) {
    const int64_t elements = 2 * kPageTokens * padded(head_dim);
    return element == Element::kInt8 ? elements + 2 * kPageTokens * int64_t{sizeof(float)}
                                     : 2 * elements;
}

Operation attention(AttentionSpec spec, Value queries, Value keys, Value values, Value out) {
    return [=](Step& step) {
        step.scratch.rewind();
        const auto job = std::make_shared<Attention>(spec, queries, keys, values, out, step);
        step.for_each_row(step.rows(out), [job](int64_t row) { job->store(row); });
        step.for_each_task(job->tasks(), [job](int64_t task) { job->attend(task); });
        if (job->merges())
            step.for_each_task(job->merges(), [job](int64_t task) { job->merge(task); });
    };
}

}  // namespace anybit
