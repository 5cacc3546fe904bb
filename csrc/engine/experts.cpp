// A mixture of experts: tokens are sorted by expert, so that each expert is one product.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "operations.h"

namespace anybit {

namespace {

struct Choice {
    int64_t token;
    int32_t expert;
    float weight;
    int64_t row;  // among the sorted rows
};

void route_token(const float* logits, int experts, int top_k, bool renormalize, float* choices,
                 float* shares) {
    std::vector<int32_t> order(experts);
    std::iota(order.begin(), order.end(), 0);
    const auto score = [&](int32_t e) { return std::isnan(logits[e]) ? -INFINITY : logits[e]; };
    std::partial_sort(order.begin(), order.begin() + top_k, order.end(), [&](int32_t a, int32_t b) {
        return score(a) != score(b) ? score(a) > score(b) : a < b;
    });
    const auto weight = [&](int rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };
    float total = 0;
    for (int rank = 0; rank < (renormalize ? top_k : experts); ++rank) total += weight(rank);
    for (int rank = 0; rank < top_k; ++rank)
        choices[rank] = float(order[rank]), shares[rank] = weight(rank) / total;
}

}  // namespace

Operation route(Value logits, bool renormalize, Value choices, Value shares) {
    return [=](Step& step) {
        step.for_each_row(step.rows(logits), [=](int64_t row) {
            route_token(logits.row(row), int(logits.width), int(choices.width), renormalize,
                        choices.row(row), shares.row(row));
        });
    };
}

Operation experts(Value x, Value chosen, Value shares, std::vector<Expert> experts, int first,
                  Activation kind, Value out) {
    return [=](Step& step) {
        step.flush();  // the tasks depend on the choices
        const int64_t tokens = step.rows(x), inner = experts[0].gate.dense.rows;
        std::vector<Choice> choices;
        std::vector<size_t> ends{0};  // of each token's choices
        for (int64_t token = 0; token < tokens; ++token) {
            for (int64_t rank = 0; rank < chosen.width; ++rank) {
                const float expert = chosen.row(token)[rank] - float(first);
                if (expert >= 0 && expert < float(experts.size()))
                    choices.push_back({token, int32_t(expert), shares.row(token)[rank], 0});
            }
            ends.push_back(choices.size());
        }
        const int64_t rows = int64_t(choices.size());
        std::vector<int64_t> counts(experts.size()), starts(experts.size());
        for (Choice& choice : choices) choice.row = counts[choice.expert]++;
        std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), int64_t{0});
        std::vector<int32_t> adapters(rows);
        for (Choice& choice : choices) {
            choice.row += starts[choice.expert];
            adapters[choice.row] = step.adapter_of(choice.token);
        }
        const auto adapter_of = [&](int64_t row) { return adapters[row]; };

        step.scratch.rewind();
        const auto take = [&](int64_t width) {
            return Value{step.scratch.take<float>(rows * width), width, width, false};
        };
        const Value sorted = take(x.width), gates = take(inner), ups = take(inner);
        Projections widen, narrow;
        UpdateTasks widen_updates, narrow_updates;
        std::vector<size_t> gate_of(experts.size()), down_of(experts.size());
        for (size_t e = 0; e < experts.size(); ++e) {
            if (!counts[e]) continue;
            gate_of[e] = widen.add(step, experts[e].gate, sorted.row(starts[e]),
                                   gates.row(starts[e]), counts[e]);
            widen.add(step, experts[e].up, sorted.row(starts[e]), ups.row(starts[e]), counts[e]);
            down_of[e] = narrow.add(step, experts[e].down, gates.row(starts[e]),
                                    sorted.row(starts[e]), counts[e]);
            const int64_t from = starts[e], to = from + counts[e];
            widen_updates.add(step, experts[e].gate_updates, sorted, gates, from, to, adapter_of);
            widen_updates.add(step, experts[e].up_updates, sorted, ups, from, to, adapter_of);
            narrow_updates.add(step, experts[e].down_updates, gates, sorted, from, to, adapter_of);
        }

        step.for_each_task(rows, [&](int64_t index) {
            const Choice& c = choices[index];
            std::copy_n(x.row(c.token), x.width, sorted.row(c.row));
            widen.prepare(gate_of[c.expert], c.row - starts[c.expert]);
            widen.prepare(gate_of[c.expert] + 1, c.row - starts[c.expert]);
        });
        step.for_each_task(
            widen.tasks(), [&](int64_t task) { widen.compute(task); },
            [&](int64_t task) { widen.warm(task); });
        std::move(widen_updates).queue(step);
        step.for_each_task(rows, [&](int64_t index) {
            const Choice& c = choices[index];
            step.kernels.layers.activate(kind, gates.row(c.row), ups.row(c.row), gates.row(c.row),
                                         inner);
            narrow.prepare(down_of[c.expert], c.row - starts[c.expert]);
        });
        step.for_each_task(
            narrow.tasks(), [&](int64_t task) { narrow.compute(task); },
            [&](int64_t task) { narrow.warm(task); });
        std::move(narrow_updates).queue(step);
        step.for_each_task(tokens, [&](int64_t token) {
            float* y = out.row(token);
            std::fill_n(y, out.width, 0.0f);
            for (size_t index = ends[token]; index < ends[token + 1]; ++index) {
                const Choice& c = choices[index];
                for (int64_t i = 0; i < out.width; ++i) y[i] += c.weight * sorted.row(c.row)[i];
            }
        });
        step.flush();
    };
}

}  // namespace anybit
