// The engine's operations against float64: float products, experts, activations and formulas.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "engine/operations.h"
#include "rows.h"

using namespace anybit;

namespace {

// A float matrix in the engine's tiles.
struct Dense {
    Rows values;
    Floats tiles;
    Weight weight;

    Dense(int rows, int cols, Random& random)
        : values(rows, cols, random), tiles((rows + 15) / 16 * 16 * cols) {
        const auto element = Element(random.below(3));
        uint8_t* bytes = reinterpret_cast<uint8_t*>(tiles.data());
        for (int row = 0; row < rows; ++row)
            for (int col = 0; col < cols; ++col) {
                uint32_t bits;
                std::memcpy(&bits, &values.data[row * cols + col], 4);
                if (element == Element::kBFloat16) bits >>= 16;
                if (element == Element::kFloat16 && bits)
                    bits = (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13;
                const int size = element == Element::kFloat32 ? 4 : 2;
                std::memcpy(bytes + ((row / 16 * cols + col) * 16 + row % 16) * size, &bits, size);
            }
        weight = {std::nullopt, {rows, cols, element, bytes}, nullptr, true};
    }

    template <class Input>
    double dot(int row, Input x) const {
        double sum = 0;
        for (int col = 0; col < values.width; ++col) sum += values.at(row, col) * x(col);
        return sum;
    }
};

Term input(int index) { return {Term::Kind::kInput, {}, {index}, 0, {}, {}}; }

Term applied(Function function, std::vector<int> operands) {
    return {Term::Kind::kApply, function, std::move(operands), 0, {}, {}};
}

void check_experts(const Kernels& kernels, Random& random) {
    const int tokens = 1 + random.below(60), width = 1 + random.below(40),
              inner = 1 + random.below(40);
    std::vector<Dense> layers;
    layers.reserve(6);
    std::vector<Expert> both;
    for (int e = 0; e < 2; ++e)
        both.push_back({{{layers.emplace_back(inner, width, random).weight, {}},
                         {layers.emplace_back(inner, width, random).weight, {}}},
                        {layers.emplace_back(width, inner, random).weight, {}}});
    Rows x(tokens, width, random), logits(tokens, 2, random), y(tokens, width);
    Rows choices(tokens, 1), shares(tokens, 1);
    run(kernels, top_k(logits.from(), logits.from(), 2, choices.from(), shares.from()), tokens);
    const Formula gated(
        {input(0), input(1), applied(Function::kRelu, {0}), applied(Function::kMul, {2, 1})},
        inner);
    run(kernels, experts(x.from(), choices.from(), shares.from(), both, 0, gated, y.from()),
        tokens);
    for (int t = 0; t < tokens; ++t) {
        const Dense* expert = &layers[logits.at(t, 1) > logits.at(t, 0) ? 3 : 0];
        const double share = std::max(logits.at(t, 0), logits.at(t, 1));
        const auto own = [&](int col) { return x.at(t, col); };
        std::vector<double> hidden;
        for (int i = 0; i < inner; ++i)
            hidden.push_back(std::max(0.0, expert[0].dot(i, own)) * expert[1].dot(i, own));
        for (int i = 0; i < width; ++i)
            require(
                std::fabs(y.at(t, i) -
                          share * expert[2].dot(i, [&](int col) { return hidden[col]; })) < 4e-3,
                "experts");
    }
}

void check_activations(const Kernels& kernels, Random& random) {
    Floats x(1 + random.below(50)), y(x.size());
    for (float& value : x) value = random.unit() * (random.below(4) ? 5 : 500);
    const auto compare = [&](Activation kind, auto exact) {
        kernels.layers.activate(kind, x.data(), nullptr, y.data(), int64_t(x.size()));
        for (size_t i = 0; i < x.size(); ++i)
            require(std::fabs(y[i] - exact(double{x[i]})) <= 1e-6 * (1 + std::fabs(y[i])),
                    "activation");
    };
    compare(Activation::kSilu, [](double v) { return v / (1 + std::exp(-v)); });
    compare(Activation::kGelu, [](double v) { return v * std::erfc(-v / std::sqrt(2.0)) / 2; });
    compare(Activation::kGeluTanh, [](double v) {
        return v * (1 + std::tanh(std::sqrt(2 / std::acos(-1.0)) * (v + 0.044715 * v * v * v))) / 2;
    });
}

void check_formulas(const Kernels& kernels, Random& random) {
    const int group = 1 + random.below(40), width = group * (1 + random.below(20));
    Rows x(3, width, random), y(1, width);
    const float* inputs[] = {x.from(0).data, x.from(1).data, x.from(2).data};
    const auto compare = [&](Term last, auto exact) {
        Formula({input(0), input(1), input(2), last}, width)
            .evaluate(kernels, inputs, 0, y.data.data());
        for (int i = 0; i < width; ++i) {
            const double expected = exact(x.at(0, i), x.at(1, i), i);
            require(std::fabs(y.data[i] - expected) <= 2e-6 * std::fabs(expected), "a formula");
        }
    };
    const auto of = [](Function function) { return applied(function, {0, 1, 2}); };
    compare(of(Function::kNeg), [](double a, double, int) { return -a; });
    compare(of(Function::kExp), [](double a, double, int) { return std::exp(a); });
    compare(of(Function::kTanh), [](double a, double, int) { return std::tanh(a); });
    compare(of(Function::kSoftplus), [](double a, double, int) { return std::log1p(std::exp(a)); });
    compare(of(Function::kMin), [](double a, double b, int) { return std::min(a, b); });
    compare(of(Function::kMax), [](double a, double b, int) { return std::max(a, b); });
    compare(of(Function::kGreater), [](double a, double b, int) { return a > b; });
    compare(of(Function::kEqual), [](double a, double b, int) { return a == b; });
    compare(of(Function::kWhere), [&](double a, double b, int i) { return a ? b : x.at(2, i); });
    const auto run_of = [&](int i) { return inputs[0] + i / group * group; };
    compare({Term::Kind::kReduce, Function::kAdd, {0}, group, {}, {}}, [&](double, double, int i) {
        return std::accumulate(run_of(i), run_of(i) + group, 0.0);
    });
    compare({Term::Kind::kReduce, Function::kMax, {0}, group, {}, {}},
            [&](double, double, int i) { return *std::max_element(run_of(i), run_of(i) + group); });
}

}  // namespace

void check_layers(const Kernels& kernels, Random& random) {
    check_experts(kernels, random);
    check_activations(kernels, random);
    check_formulas(kernels, random);
}
