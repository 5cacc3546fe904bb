// The operations that an architecture is written in. Each returns what queues its work on a Step.
// Widths are checked by the caller, in anybit/backends/cpu/program.py.
#pragma once

#include "projection.h"
#include "step.h"

namespace anybit {

// out = table[token] * scale, or table[position] * scale. The table holds the rows from `first` on,
// and any other gives zeros.
Operation embed(Weight table, int64_t first, bool by_position, float scale, Value out);

// RMS norm, or with `centre` layer norm, over each run of `size` columns. `bias` may be null.
Operation norm(Value x, const float* weight, const float* bias, int64_t size, float epsilon,
               bool centre, Value out);

Operation add(Value a, Value b, Value out);

// out = activation(x) * gate. The gate's data may be null.
Operation activate(Activation kind, Value x, Value gate, Value out);

Operation soft_cap(Value x, float cap, Value out);

// out = [cos | sin] of position * frequencies, times `factor`.
Operation angles(const float* frequencies, float factor, Value out);

// Rotates the first angles.width columns of each head, pairing column i with i + angles.width / 2.
Operation rope(Value x, Value angles, int64_t head_dim, Value out);

// Keeps the rows that need logits.
Operation select_outputs(Value x, Value out);

// Several products of one input, which is prepared once where they allow it.
Operation project(Value x, std::vector<Weight> weights, std::vector<Value> outs);

// An adapter's change to the product y of x: y = gains * y + up(down(x)). Both are fp32 matrices.
struct Update {
    Weight down, up;
    const float* gains;  // may be null
};
using Updates = std::vector<std::optional<Update>>;  // one for each adapter

// Changes each of `outs` in place, each row by the adapter of its sequence.
Operation adapt(Value x, std::vector<Updates> updates, std::vector<Value> outs);

// Finishes what is queued, then calls `call(rows of x)` on the thread that runs the step.
Operation call_out(Value x, std::function<void(int64_t)> call);

struct AttentionSpec {
    int heads, kv_heads, head_dim;
    float scale, softcap;
    int32_t window;
    uint8_t* cache;  // this layer's share of page 0
    int64_t page_stride;
    Element element;
};

// The bytes that one KV head takes of a page.
int64_t head_page_bytes(int head_dim, Element element);

// Stores keys and values in the cache, then attends causally.
Operation attention(AttentionSpec spec, Value queries, Value keys, Value values, Value out);

struct Expert {
    Weight gate, up, down;
};

// Each token takes the softmax of `logits`, and sums its `top_k` experts' gated MLPs.
// `experts` are those from `first` on, and the others are left out of the sum.
Operation experts(Value x, Value logits, std::vector<Expert> experts, int first, int top_k,
                  bool renormalize, Activation kind, Value out);

}  // namespace anybit
