// A mixture of experts: tokens are sorted by expert, so that each expert is one product.
#include <algorithm>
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

}  // namespace

Operation experts(Value x, Value chosen, Value shares, std::vector<Expert> experts, int first,
                  Formula activation, Value out) {
    return [=](Step& step) {
        step.flush();  // the tasks depend on the choices
        const int64_t tokens = step.rows(x), inner = experts[0].down.weight.dense.cols;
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
        const size_t widening = experts[0].widening.size();
        const Value sorted = take(x.width), wide[] = {take(inner), take(inner)},
                    hidden = take(inner);
        Projections widen, narrow;
        UpdateTasks widen_updates, narrow_updates;
        std::vector<size_t> last_of(experts.size()), down_of(experts.size());
        for (size_t e = 0; e < experts.size(); ++e) {
            if (!counts[e]) continue;
            const int64_t from = starts[e], to = from + counts[e];
            for (size_t i = 0; i < widening; ++i) {
                const Layer& layer = experts[e].widening[i];
                last_of[e] =
                    widen.add(step, layer.weight, sorted.row(from), wide[i].row(from), counts[e]);
                widen_updates.add(step, layer.updates, sorted, wide[i], from, to, adapter_of);
            }
            const Layer& down = experts[e].down;
            down_of[e] =
                narrow.add(step, down.weight, hidden.row(from), sorted.row(from), counts[e]);
            narrow_updates.add(step, down.updates, hidden, sorted, from, to, adapter_of);
        }

        step.for_each_task(rows, [&](int64_t index) {
            const Choice& c = choices[index];
            std::copy_n(x.row(c.token), x.width, sorted.row(c.row));
            for (size_t i = 0; i < widening; ++i)
                widen.prepare(last_of[c.expert] - i, c.row - starts[c.expert]);
        });
        step.for_each_task(
            widen.tasks(), [&](int64_t task) { widen.compute(task); },
            [&](int64_t task) { widen.warm(task); });
        std::move(widen_updates).queue(step);
        step.for_each_task(rows, [&](int64_t index) {
            const Choice& c = choices[index];
            const float* inputs[] = {wide[0].row(c.row), wide[1].row(c.row)};
            activation.evaluate(step.kernels, inputs, 0, hidden.row(c.row));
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
