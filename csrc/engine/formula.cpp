#include "formula.h"

#include <algorithm>
#include <numeric>

#include "operations.h"

namespace anybit {

namespace {

// Long enough to hide the choice of each term's loop.
constexpr int64_t kBlock = 512;

}  // namespace

Formula::Formula(std::vector<Term> terms, int64_t width) : width_(width) {
    int64_t unit = 1;
    std::vector<size_t> last_uses(terms.size());
    for (size_t index = 0; index < terms.size(); ++index) {
        const Term& term = terms[index];
        if (term.kind == Term::Kind::kReduce) unit = std::lcm(unit, term.group);
        if (term.kind != Term::Kind::kInput)
            for (const int operand : term.operands) last_uses[operand] = index;
    }
    block_ = std::min(width, std::max(unit, kBlock / unit * unit));

    std::vector<int> free;
    for (size_t index = 0; index < terms.size(); ++index) {
        Instruction next{std::move(terms[index]), 0, {}};
        if (next.kind != Term::Kind::kInput)
            for (const int operand : next.operands)
                if (last_uses[operand] == index)
                    free.push_back(instructions_[operand].place), last_uses[operand] = 0;
        if (free.empty()) free.push_back(registers_++);
        next.place = free.back();
        free.pop_back();
        if (next.values.size() == 1) next.values.assign(block_, float(next.values[0]));
        for (int64_t first = 0; first < int64_t(next.columns.size()); first += block_)
            next.runs.push_back(runs_of(&next.columns[first], std::min(block_, width - first)));
        instructions_.push_back(std::move(next));
    }
}

std::vector<Formula::Run> Formula::runs_of(const int32_t* columns, int64_t count) {
    std::vector<Run> runs{{columns[0], 1, 1}};
    for (int64_t at = 1; at < count; ++at) {
        Run& last = runs.back();
        if (last.count == 1) last.step = columns[at] - last.first;
        if (columns[at] - columns[at - 1] == last.step)
            ++last.count;
        else
            runs.push_back({columns[at], 1, 1});
    }
    return runs;
}

const float* Formula::gather(const std::vector<Run>& runs, const float* x, float* out) {
    if (runs.size() == 1 && runs[0].step == 1) return x + runs[0].first;
    float* y = out;
    for (const auto [first, step, count] : runs) {
        if (step == 1)
            std::copy_n(x + first, count, y);
        else if (step == 0)
            std::fill_n(y, count, float(x[first]));
        else
            for (int32_t i = 0; i < count; ++i) y[i] = x[first + i * step];
        y += count;
    }
    return out;
}

void Formula::evaluate(const Kernels& kernels, const float* const* inputs, float position,
                       float* out) const {
    thread_local Scratch scratch;
    scratch.reset();
    const size_t terms = instructions_.size();
    float* registers = scratch.take<float>(registers_ * block_);
    const float** values = scratch.take<const float*>(int64_t(terms));
    for (int64_t first = 0, block = 0; first < width_; first += block_, ++block) {
        const int64_t count = std::min(block_, width_ - first);
        for (size_t index = 0; index < terms; ++index) {
            const Instruction& term = instructions_[index];
            float* y = index + 1 < terms ? registers + term.place * block_ : out + first;
            values[index] = y;
            switch (term.kind) {
                case Term::Kind::kInput: {
                    const float* x = inputs[term.operands[0]];
                    values[index] = term.runs.empty() ? x + first : gather(term.runs[block], x, y);
                    break;
                }
                case Term::Kind::kConstant:
                    values[index] = &term.values[int64_t(term.values.size()) < width_ ? 0 : first];
                    break;
                case Term::Kind::kPosition:
                    std::fill_n(y, count, position);
                    break;
                case Term::Kind::kApply: {
                    const float* operands[3] = {};
                    for (size_t i = 0; i < term.operands.size(); ++i)
                        operands[i] = values[term.operands[i]];
                    kernels.layers.apply(term.function, operands, y, count);
                    break;
                }
                case Term::Kind::kReduce:
                    kernels.layers.reduce(term.function, term.group, values[term.operands[0]], y,
                                          count);
            }
        }
        if (values[terms - 1] != out + first) std::copy_n(values[terms - 1], count, out + first);
    }
}

Operation elementwise(Formula formula, std::vector<Value> inputs, Value out) {
    return [=](Step& step) {
        step.for_each_row(step.rows(out), [&](int64_t row) {
            thread_local std::vector<const float*> rows;
            rows.clear();
            for (const Value& input : inputs) rows.push_back(input.row(row));
            formula.evaluate(step.kernels, rows.data(), float(step.positions[row]), out.row(row));
        });
    };
}

}  // namespace anybit
