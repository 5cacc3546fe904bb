// The operations that keep nothing between steps. Each returns what queues its work on a Step.
// Widths are checked by the caller, in anybit/ir/graph.py.
#pragma once

#include "adapters.h"
#include "formula.h"
#include "projection.h"
#include "step.h"

namespace anybit {

// out = table[token] * scale, or table[position] * scale. The table holds the rows from `first` on,
// and any other gives zeros. kEmbedded counts as token 0.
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

Operation elementwise(Formula formula, std::vector<Value> inputs, Value out);

Operation concat(std::vector<Value> inputs, Value out);

// out = [cos | sin] of position * frequencies, times `factor`. Unless `axes` is empty, it says
// which of the token's three positions each frequency takes.
Operation angles(const float* frequencies, std::vector<int> axes, float factor, Value out);

// Rotates angles.width columns of each head, from `first` on. A column's partner is its neighbour
// if `interleaved`, and else is angles.width / 2 away.
Operation rope(Value x, Value angles, int64_t head_dim, int64_t first, bool interleaved, Value out);

// Keeps the rows that need logits.
Operation select_outputs(Value x, Value out);

// Several products of one input, which is prepared once where they allow it.
Operation project(Value x, std::vector<Weight> weights, std::vector<Value> outs);

// Each run of weight.cols columns, times its own equal share of a float weight's rows.
Operation project_heads(Value x, Weight weight, Value out);

// Changes each of `outs` in place, each row by the adapter of its sequence.
Operation adapt(Value x, std::vector<Updates> updates, std::vector<Value> outs);

// Finishes what is queued, then calls `call(rows of x)` on the thread that runs the step.
Operation call_out(Value x, std::function<void(int64_t)> call);

// In each run of `group` columns, the places of the largest keys, as floats, and the scores there.
Operation top_k(Value keys, Value scores, int64_t group, Value choices, Value picked);

struct Layer {
    Weight weight;
    Updates updates;
};

struct Expert {
    std::vector<Layer> widening;  // the gate, if there is one, and up: the activation's inputs
    Layer down;
};

// Sums the MLPs of each token's chosen experts, times their shares.
// `experts` are those from `first` on, and the others are left out of the sum.
Operation experts(Value x, Value choices, Value shares, std::vector<Expert> experts, int first,
                  Formula activation, Value out);

}  // namespace anybit
