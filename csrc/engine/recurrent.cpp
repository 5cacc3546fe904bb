#include "recurrent.h"

#include <algorithm>

namespace anybit {

namespace {

constexpr int64_t kTaskChannels = 256;
constexpr int64_t kLineFloats = 16;

// `body(step, chunk, part)`, for each part of each chunk's state. Chunks differ in length, so each
// thread's share of the tasks has some parts of all of them.
template <class Body>
Operation for_each_part(int64_t parts, Body body) {
    return [=](Step& step) {
        const int64_t chunks = int64_t(step.chunks.size());
        step.for_each_task(parts * chunks, [&step, &body, chunks](int64_t task) {
            const int64_t chunk = task % chunks;
            if (!step.chunks[chunk].tokens.empty()) body(step, chunk, task / chunks);
        });
    };
}

// `a` and `d` are null for the delta rule.
Operation scan(StateSlots slots, int key_dim, const float* a, const float* d, Value q, Value k,
               Value v, Value log_decay, Value rate, Value out) {
    const int64_t heads = rate.width, value_dim = v.width / heads;
    const int64_t group = heads / (k.width / key_dim);
    const int64_t strips = (value_dim + kStripColumns - 1) / kStripColumns;
    return for_each_part(heads * strips, [=](const Step& step, int64_t chunk, int64_t strip) {
        const int64_t first = step.chunk_starts[chunk], head = strip / strips;
        const int64_t column = strip % strips * kStripColumns;
        const int64_t key_at = head / group * key_dim, value_at = head * value_dim + column;
        const auto rows = [&](const Value& value, int64_t offset) {
            return TokenRows{value.row(first) + offset, value.stride};
        };
        thread_local Scratch scratch;
        scratch.reset();
        step.kernels.recurrent.scan({
            !a,
            key_dim,
            int(std::min<int64_t>(kStripColumns, value_dim - column)),
            step.chunk_starts[chunk + 1] - first,
            rows(q, key_at),
            rows(k, key_at),
            rows(v, value_at),
            rows(out, value_at),
            rows(log_decay, head),
            rows(rate, head),
            a ? a[head] : 1,
            d ? d[head] : 0,
            slots.data + strip * strip_floats(key_dim),
            slots.stride,
            step.chunks[chunk].source,
            &step.saves[first],
            scratch.take<float>(strip_floats(key_dim)),
        });
    });
}

}  // namespace

// A task's share of the state is [taps - 1][its channels].
Operation convolution(StateSlots slots, const float* weight, const float* bias, int taps, bool silu,
                      Value x, Value out) {
    const int64_t parts = (x.width + kTaskChannels - 1) / kTaskChannels, kept = taps - 1;
    return for_each_part(parts, [=](const Step& step, int64_t chunk, int64_t part) {
        static constexpr float kZeros[kTaskChannels] = {};
        const int64_t at = part * kTaskChannels, channels = std::min(kTaskChannels, x.width - at);
        const int64_t end = step.chunk_starts[chunk + 1];
        const auto kept_in = [&](int32_t slot, int64_t tap) {
            return slots.slot(slot) + at * kept + tap * channels;
        };
        const int32_t source = step.chunks[chunk].source;
        const float* inputs[kMaxTaps];
        for (int64_t tap = 0; tap < kept; ++tap)
            inputs[tap] = source == kNoSlot ? kZeros : kept_in(source, tap);
        const Taps all{inputs, weight + at, x.width, bias + at, taps, silu};
        for (int64_t row = step.chunk_starts[chunk]; row < end; ++row) {
            for (int64_t i = 0; row + 2 < end && i < channels; i += kLineFloats) {
                __builtin_prefetch(x.row(row + 2) + at + i);
                __builtin_prefetch(out.row(row + 2) + at + i, 1);
            }
            inputs[kept] = x.row(row) + at;
            step.kernels.recurrent.convolve(all, out.row(row) + at, channels);
            std::copy(inputs + 1, inputs + taps, inputs);
            // The oldest goes first, since the slot may be the source.
            for (int64_t tap = 0; step.saves[row] != kNoSlot && tap < kept; ++tap)
                std::copy_n(inputs[tap], channels, kept_in(step.saves[row], tap));
        }
    });
}

Operation delta_rule(StateSlots slots, int key_dim, Value q, Value k, Value v, Value log_decay,
                     Value beta, Value out) {
    return scan(slots, key_dim, nullptr, nullptr, q, k, v, log_decay, beta, out);
}

Operation mamba2(StateSlots slots, int state_size, const float* a, const float* d, Value c, Value b,
                 Value x, Value dt, Value out) {
    return scan(slots, state_size, a, d, c, b, x, dt, dt, out);
}

}  // namespace anybit
