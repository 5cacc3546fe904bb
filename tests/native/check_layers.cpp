// The engine's operations against float64: attention, float products, experts and activations.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "check.h"
#include "engine/operations.h"
#include "engine/program.h"

using namespace anybit;

namespace {

struct Rows {
    Floats data;
    int64_t width;

    Rows(int64_t count, int64_t width) : data(count * width), width(width) {}
    // Multiples of 1/64 in -2..2, which fp16 and bf16 hold exactly.
    Rows(int64_t count, int64_t width, Random& random) : Rows(count, width) {
        for (float& value : data) value = float(random.below(257) - 128) / 64;
    }
    Value from(int64_t row = 0) { return {&data[row * width], width, width, false}; }
    double at(int64_t row, int64_t col) const { return data[row * width + col]; }
};

void run(const Kernels& kernels, Operation operation, int count, int first = 0,
         std::vector<int32_t> pages = {}) {
    if (pages.empty()) pages.resize(count);
    Program program(kernels, {count, 0, 1, first + count, int64_t(pages.size())});
    program.append(std::move(operation), 0);
    program.run({{std::vector<int32_t>(count), first, pages, 0}}, 2, false);
}

void check_attention(const Kernels& kernels, Random& random) {
    const int tokens = 1 + random.below(random.below(3) ? 40 : 560);
    const int wide[] = {64, 80, 96, 128, kMaxHeadDim};
    const int dim = tokens > 300 || random.below(3) ? 2 + random.below(40) : wide[random.below(5)];
    const int kv_heads = 1 + random.below(2), group = 1 + random.below(tokens > 40 ? 2 : 7),
              heads = kv_heads * group;
    const Element element = random.below(2) ? Element::kInt8 : Element::kFloat16;
    const int64_t page_bytes = kv_heads * head_page_bytes(dim, element);
    std::vector<int32_t> pages((tokens + kPageTokens - 1) / kPageTokens);
    std::iota(pages.rbegin(), pages.rend(), 0);
    Floats cache(pages.size() * page_bytes / sizeof(float));
    const int window = random.below(2) ? tokens : 1 + random.below(tokens);
    const AttentionSpec spec{heads,
                             kv_heads,
                             dim,
                             std::min(0.3f, 2 / std::sqrt(float(dim))),
                             float(random.below(2) * 3),
                             window,
                             reinterpret_cast<uint8_t*>(cache.data()),
                             page_bytes,
                             element};
    Rows q(tokens, heads * dim, random), k(tokens, kv_heads * dim, random),
        v(tokens, kv_heads * dim, random);
    Rows whole(tokens, heads * dim), pieces(tokens, heads * dim);
    run(kernels, attention(spec, q.from(), k.from(), v.from(), whole.from()), tokens, 0, pages);
    for (int first = 0, count; first < tokens; first += count) {
        count = std::min(tokens - first, 1 + random.below(random.below(2) ? 2 : 90));
        run(kernels,
            attention(spec, q.from(first), k.from(first), v.from(first), pieces.from(first)), count,
            first, pages);
    }
    require(whole.data == pieces.data, "attention ignores how tokens are cut");

    // One program, which repeats its step from token to token.
    Rows query(1, q.width), key(1, k.width), value(1, v.width), out(1, q.width);
    Program decoder(kernels, {1, 0, 1, tokens, int64_t(pages.size())});
    decoder.append(attention(spec, query.from(), key.from(), value.from(), out.from()), 0);
    for (int t = std::max(0, tokens - 40); t < tokens; ++t) {
        std::copy_n(q.from(t).data, q.width, query.from().data);
        std::copy_n(k.from(t).data, k.width, key.from().data);
        std::copy_n(v.from(t).data, v.width, value.from().data);
        decoder.run({{{0}, t, pages, 0}}, 2, false);
        require(std::equal(out.data.begin(), out.data.end(), whole.from(t).data),
                "a repeated step is a new one's equal");
    }

    for (int t = tokens - 1; t >= 0; t -= 1 + tokens / 30)
        for (int head = 0; head < heads; ++head) {
            std::vector<double> sums(dim);
            double total = 0;
            for (int seen = std::max(0, t + 1 - window); seen <= t; ++seen) {
                double score = 0;
                for (int i = 0; i < dim; ++i)
                    score +=
                        q.at(t, head * dim + i) * k.at(seen, head / group * dim + i) * spec.scale;
                const double weight =
                    std::exp(spec.softcap ? spec.softcap * std::tanh(score / spec.softcap) : score);
                total += weight;
                for (int i = 0; i < dim; ++i)
                    sums[i] += weight * v.at(seen, head / group * dim + i);
            }
            for (int i = 0; i < dim; ++i)
                require(std::fabs(whole.at(t, head * dim + i) - sums[i] / total) <
                            (element == Element::kInt8 ? 0.06 : 2e-5),
                        "attention");
        }
}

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

void check_experts(const Kernels& kernels, Random& random) {
    const int tokens = 1 + random.below(60), width = 1 + random.below(40),
              inner = 1 + random.below(40);
    std::vector<Dense> layers;
    layers.reserve(6);
    std::vector<Expert> both;
    for (int e = 0; e < 2; ++e)
        both.push_back({layers.emplace_back(inner, width, random).weight,
                        layers.emplace_back(inner, width, random).weight,
                        layers.emplace_back(width, inner, random).weight,
                        {},
                        {},
                        {}});
    Rows x(tokens, width, random), logits(tokens, 2, random), y(tokens, width);
    Rows choices(tokens, 1), shares(tokens, 1);
    run(kernels, route(logits.from(), false, choices.from(), shares.from()), tokens);
    run(kernels,
        experts(x.from(), choices.from(), shares.from(), both, 0, Activation::kRelu, y.from()),
        tokens);
    for (int t = 0; t < tokens; ++t) {
        const Dense* expert = &layers[logits.at(t, 1) > logits.at(t, 0) ? 3 : 0];
        const double share = 1 / (1 + std::exp(-std::fabs(logits.at(t, 0) - logits.at(t, 1))));
        const auto input = [&](int col) { return x.at(t, col); };
        std::vector<double> hidden;
        for (int i = 0; i < inner; ++i)
            hidden.push_back(std::max(0.0, expert[0].dot(i, input)) * expert[1].dot(i, input));
        for (int i = 0; i < width; ++i)
            require(
                std::fabs(y.at(t, i) -
                          share * expert[2].dot(i, [&](int col) { return hidden[col]; })) < 2e-3,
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

}  // namespace

void check_layers(const Kernels& kernels, Random& random) {
    check_attention(kernels, random);
    check_experts(kernels, random);
    check_activations(kernels, random);
}
