// Trellis matrices, against float64 arithmetic on the layout of docs/format.md.
#include <algorithm>
#include <bitset>
#include <cmath>

#include "check.h"
#include "half.h"
#include "linear.h"
#include "pack.h"
#include "pack_trellis.h"
#include "training.h"

using namespace anybit;

namespace {

using Doubles = std::vector<double>;

// The rotation from its definition, one axis at a time.
Doubles rotated(const Doubles& x) {
    const size_t width = x.size(), run = width & -width, runs = width / run;
    const size_t inner = 32, outer = run / inner;  // a Hadamard matrix is a product of two
    const auto along = [&](const Doubles& in, size_t size, size_t stride, auto entry) {
        Doubles out(width), matrix;
        for (size_t at = 0; at < size * size; ++at) matrix.push_back(entry(at / size, at % size));
        for (size_t at = 0; at < width; ++at)
            for (size_t i = at / stride % size, j = 0; j < size; ++j)
                out[at] += matrix[i * size + j] * in[at + (j - i) * stride] / std::sqrt(size);
        return out;
    };
    const auto sign = [](size_t i, size_t j) {
        return std::bitset<32>(i & j).count() % 2 ? -1 : 1;
    };
    const auto cosine = [&](size_t i, size_t j) {
        return std::sqrt(2) * std::cos(std::acos(-1) * (i + 0.5) * (j + 0.5) / runs);
    };
    return along(along(along(x, inner, 1, sign), outer, inner, sign), runs, run, cosine);
}

double norm(const Doubles& x) {
    double sum = 0;
    for (const double value : x) sum += value * value;
    return std::sqrt(sum);
}

struct Stored {
    Spec spec;
    int64_t width;
    std::vector<uint8_t> codes, row_scales, column_scales;

    explicit Stored(const Spec& s)
        : spec(s),
          width((s.cols + 31) / 32 * 32),
          codes(s.rows * width * s.bits / 8),
          row_scales(2 * s.rows),
          column_scales(2 * s.cols) {}

    TrellisParts parts() { return {codes.data(), row_scales.data(), column_scales.data()}; }

    double column_scale(int64_t col) const {
        const int value = column_scales[2 * col] | column_scales[2 * col + 1] << 8;
        return std::ldexp((value >> 15 ? -1 : 1) * (128 + (value & 127)), (value >> 7 & 255) - 134);
    }

    Doubles rotated_row(int64_t row, const std::vector<int>& levels) const {
        Doubles out;
        uint32_t path = 0;
        for (int64_t bit = row * width * spec.bits; int64_t(out.size()) < width;) {
            int code = 0;
            for (int i = 0; i < spec.bits; ++i, ++bit) code |= (codes[bit / 8] >> bit % 8 & 1) << i;
            path = path << 1 | (code & 1);
            const int z1 = (path ^ path >> 1 ^ path >> 6) & 1, z0 = (path >> 2 ^ path >> 4) & 1;
            out.push_back(levels[code / 2 * 4 + 2 * z1 + z0] *
                          double(read_float16(&row_scales[2 * row])));
        }
        return out;
    }

    Doubles rotated_token(const float* x) const {
        Doubles scaled(width);
        for (int64_t col = 0; col < spec.cols; ++col) scaled[col] = x[col] * column_scale(col);
        return rotated(scaled);
    }
};

// `extreme` is 0 for random weights, and 1 or 2 for all the lowest or all the highest.
Stored random_matrix(const Spec& spec, int extreme, Random& random) {
    Stored s(spec);
    for (auto& byte : s.codes) byte = uint8_t(extreme ? 255 * (extreme - 1) : random.below(256));
    for (auto& byte : s.row_scales) byte = uint8_t(random.below(256));
    for (int64_t row = 0; row < spec.rows; ++row) s.row_scales[2 * row + 1] &= 0x9f;
    for (int64_t col = 0; col < spec.cols; ++col) {
        s.column_scales[2 * col] = uint8_t(random.below(256));
        s.column_scales[2 * col + 1] = uint8_t(0x3f | random.below(2) << 7);
    }
    return s;
}

std::vector<int> random_levels(int bits, bool extreme, Random& random) {
    const int halves = bits <= 4 ? 64 : 128;
    std::vector<int> levels(2 << bits);
    for (int i = 0; i < 1 << bits; ++i) {
        levels[i] = -1 - 2 * (extreme ? halves - 1 : random.below(halves));
        levels[levels.size() - 1 - i] = -levels[i];
    }
    return levels;
}

// What the int8 kernels take a rotated token to be. Checks that it is `wanted`, finely rounded.
Doubles rounded(const Kernels& kernels, const Matrix& m, const float* x, const Doubles& wanted) {
    std::vector<ActivationBlock> blocks(m.blocks);
    Floats work(rotation_floats(m.blocks), NAN);
    TokenScale token;
    kernels.trellis.int8.prepare(
        {m, x, nullptr, nullptr, 1, 1, blocks.data(), nullptr, nullptr, &token, work.data()}, 0);
    const double step = token.scale / 2, noise = 1e-6 * norm(wanted);
    Doubles out;
    double top = 0;
    for (size_t col = 0; col < wanted.size(); ++col) {
        const size_t segment = col / m.blocks;
        out.push_back(step * blocks[col % m.blocks].values[segment % 8 * 4 + segment / 8]);
        require(std::fabs(out[col] - wanted[col]) <= step / 2 + noise, "rotated, then rounded");
        top = std::max(top, std::fabs(wanted[col]));
    }
    require(step <= top / 31, "the rotated activations' step is fine");
    return out;
}

// Adds tokens of zeros, and those that the rotation turns into constants: the worst for sums.
Floats trellis_tokens(const Stored& stored, int64_t tokens, Random& random) {
    const int64_t cols = stored.spec.cols;
    Floats x = random_tokens(tokens, cols, random);
    const Doubles flat = rotated(Doubles(stored.width, random.unit()));
    for (int64_t t = 0; t < tokens; ++t)
        for (int64_t kind = random.below(12), col = 0; kind < 3 && col < cols; ++col)
            x[t * cols + col] = kind ? float(flat[col] / stored.column_scale(col)) : 0;
    return x;
}

void check_forward(const Kernels& kernels, const Stored& stored, const Matrix& m,
                   const std::vector<Doubles>& rows, int64_t tokens, bool exact, Random& random) {
    Floats x = trellis_tokens(stored, tokens, random);
    Floats bias(m.rows), y(tokens * m.rows, NAN), alone(m.rows);
    const bool has_bias = random.below(2);
    for (float& value : bias) value = has_bias ? random.unit() : 0;
    const auto multiply = [&](const float* in, Floats& out) {
        linear(kernels, m, in, has_bias ? bias.data() : nullptr, out.data(), out.size() / m.rows,
               exact, 1 + random.below(3));
    };
    multiply(x.data(), y);
    for (int64_t t = 0; t < tokens; ++t) {
        Doubles seen = stored.rotated_token(&x[t * m.cols]);
        if (!exact) seen = rounded(kernels, m, &x[t * m.cols], seen);
        for (int64_t row = 0; row < m.rows; ++row) {
            double sum = bias[row];
            for (size_t col = 0; col < seen.size(); ++col) sum += rows[row][col] * seen[col];
            require(std::fabs(y[t * m.rows + row] - sum) <=
                        1e-7 + (exact ? 3e-6 : 5e-7) * norm(rows[row]) * norm(seen),
                    exact ? "float trellis product" : "int8 trellis product");
        }
    }
    const int t = random.below(int(tokens));
    multiply(&x[t * m.cols], alone);
    require(std::equal(alone.begin(), alone.end(), &y[t * m.rows]),
            "a token's trellis product ignores its batch");

    x[t * m.cols + random.below(int(m.cols))] = random.below(2) ? NAN : INFINITY;
    Floats spoilt(y.size());
    multiply(x.data(), spoilt);
    for (size_t at = 0; at < y.size(); ++at)
        require(int64_t(at) / m.rows == t ? !std::isfinite(spoilt[at]) : spoilt[at] == y[at],
                "what is not finite spreads over its own token");
}

// Weights and gradients are each rounded, to within 1/126 and 1/62 of the largest near them.
void check_backward(const Kernels& kernels, const Stored& stored, const Matrix& m,
                    const std::vector<Doubles>& rows, int64_t tokens, Random& random) {
    Floats y(tokens * m.rows), x(tokens * m.cols, NAN);
    for (float& value : y) value = random.unit();
    linear_transposed(kernels, m, y.data(), x.data(), tokens, 1 + random.below(3));
    double top = 0;
    for (const Doubles& row : rows) top = std::max(top, norm(row));
    for (int64_t t = 0; t < tokens; ++t) {
        const Doubles gradient(&y[t * m.rows], &y[t * m.rows] + m.rows);
        Doubles sums(stored.width), misses(m.cols);
        for (int64_t row = 0; row < m.rows; ++row)
            for (size_t col = 0; col < sums.size(); ++col)
                sums[col] += gradient[row] * rows[row][col];
        sums = rotated(sums);
        for (int64_t col = 0; col < m.cols; ++col)
            misses[col] = x[t * m.cols + col] / stored.column_scale(col) - sums[col];
        require(norm(misses) <= top * norm(gradient) / 42, "the transposed trellis product");
    }
}

}  // namespace

void check_trellis(const Kernels& kernels, int index, Random& random) {
    // Widths with every number of Hadamard stages in a pass, with odd factors, with fewer blocks
    // than the path has memory, and past one panel.
    const int64_t widths[] = {32, 64, 96, 128, 192, 224, 256, 512, 1120, 1536, 2048};
    const int64_t width = widths[index % std::size(widths)];
    const int bits = 2 + index % 5, extreme = std::max(0, random.below(5) - 2);
    const int64_t cols = width - (random.below(2) ? random.below(32) : 0);
    const Spec spec{1 + random.below(70), cols, bits, 0, TableType::kTrellis,
                    ScaleType::kFloat16,  false};
    Stored stored = random_matrix(spec, extreme, random), again(spec);
    const std::vector<int> levels = random_levels(bits, extreme, random);
    Floats packed(describe(spec, nullptr).bytes / sizeof(float), NAN), values(cols);
    pack_trellis(spec, stored.parts(), levels.data(), reinterpret_cast<uint8_t*>(packed.data()), 2);
    const Matrix m = describe(spec, packed.data());
    unpack_trellis(m, again.parts(), 2);
    require(again.codes == stored.codes && again.row_scales == stored.row_scales &&
                again.column_scales == stored.column_scales,
            "unpack_trellis undoes pack_trellis");

    std::vector<Doubles> rows;
    for (int64_t row = 0; row < spec.rows; ++row) {
        const Doubles weights = rotated(rows.emplace_back(stored.rotated_row(row, levels)));
        const double slack = 5e-7 * norm(weights);
        dequantize_row(kernels, m, row, values.data());
        for (int64_t col = 0; col < cols; ++col)
            require(std::fabs(values[col] / stored.column_scale(col) - weights[col]) <= slack,
                    "dequantize a trellis row");
    }
    const int64_t many = (width == 32 ? kMaxSliceTokens : 9) + random.below(30);
    for (const int64_t tokens : {int64_t{1}, int64_t{2 + random.below(7)}, many})
        for (const bool exact : {false, true})
            check_forward(kernels, stored, m, rows, tokens, exact, random);
    check_backward(kernels, stored, m, rows, many, random);
    check_grouped(kernels, m, random, many);
}
