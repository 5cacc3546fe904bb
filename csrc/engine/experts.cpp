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

// Appends one token's choices.
void route(int64_t token, const float* logits, int experts, int top_k, bool renormalize,
           std::vector<Choice>& choices) {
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
        choices.push_back({token, order[rank], weight(rank) / total, 0});
}

}  // namespace

Operation experts(Value x, Value logits, std::vector<Expert> experts, int first, int top_k,
                  bool renormalize, Activation kind, Value out) {
    return [=](Step& step) {
        step.flush();  // the tasks depend on the router's output
        const int64_t tokens = step.rows(x), inner = experts[0].gate.dense.rows;
        std::vector<Choice> choices;
        std::vector<size_t> ends{0};  // of each token's choices
        for (int64_t token = 0; token < tokens; ++token) {
            route(token, logits.row(token), int(logits.width), top_k, renormalize, choices);
            const auto is_absent = [&](const Choice& c) {
                return c.expert < first || c.expert - first >= int(experts.size());
            };
            choices.erase(std::remove_if(choices.begin() + ends.back(), choices.end(), is_absent),
                          choices.end());
            ends.push_back(choices.size());
        }
        for (Choice& choice : choices) choice.expert -= first;
        const int64_t rows = int64_t(choices.size());
        std::vector<int64_t> counts(experts.size()), starts(experts.size());
        for (Choice& choice : choices) choice.row = counts[choice.expert]++;
        std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), int64_t{0});
        for (Choice& choice : choices) choice.row += starts[choice.expert];

        step.scratch.rewind();
        const auto take = [&](int64_t width) {
            return Value{step.scratch.take<float>(rows * width), width, width, false};
        };
        const Value sorted = take(x.width), gates = take(inner), ups = take(inner);
        Projections widen, narrow;
        std::vector<size_t> gate_of(experts.size()), down_of(experts.size());
        for (size_t e = 0; e < experts.size(); ++e) {
            if (!counts[e]) continue;
            gate_of[e] = widen.add(step, experts[e].gate, sorted.row(starts[e]),
                                   gates.row(starts[e]), counts[e]);
            widen.add(step, experts[e].up, sorted.row(starts[e]), ups.row(starts[e]), counts[e]);
            down_of[e] = narrow.add(step, experts[e].down, gates.row(starts[e]),
                                    sorted.row(starts[e]), counts[e]);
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
        step.for_each_task(rows, [&](int64_t index) {
            const Choice& c = choices[index];
            step.kernels.layers.activate(kind, gates.row(c.row), ups.row(c.row), gates.row(c.row),
                                         inner);
            narrow.prepare(down_of[c.expert], c.row - starts[c.expert]);
        });
        step.for_each_task(
            narrow.tasks(), [&](int64_t task) { narrow.compute(task); },
            [&](int64_t task) { narrow.warm(task); });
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
