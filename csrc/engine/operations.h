// The operations that keep nothing between steps. Each returns what queues its work on a Step.
// Widths are checked by the caller, in anybit/ir/graph.py.
#pragma once

#include "adapters.h"
#include "projection.h"
#include "step.h"

namespace anybit {

// out = table[token] * scale, or table[position] * scale. The table holds the rows from `first` on,
// and any other gives zeros.
Operation embed(Weight table, int64_t first, bool by_position, float scale, Value out);

// Where a token is kEmbedded, replaces its row of `x` by the same row of `given`.
Operation substitute(Value given, Value x);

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

// Changes each of `outs` in place, each row by the adapter of its sequence.
Operation adapt(Value x, std::vector<Updates> updates, std::vector<Value> outs);

// Finishes what is queued, then calls `call(rows of x)` on the thread that runs the step.
Operation call_out(Value x, std::function<void(int64_t)> call);

// Each token's choices.width best experts, as floats, and their shares: the softmax of all the
// logits, or with `renormalize` of the chosen ones.
Operation route(Value logits, bool renormalize, Value choices, Value shares);

struct Expert {
    Weight gate, up, down;
    Updates gate_updates, up_updates, down_updates;
};

// Sums the gated MLPs of each token's chosen experts, times their shares.
// `experts` are those from `first` on, and the others are left out of the sum.
Operation experts(Value x, Value choices, Value shares, std::vector<Expert> experts, int first,
                  Activation kind, Value out);

}  // namespace anybit
