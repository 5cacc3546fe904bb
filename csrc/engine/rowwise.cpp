// The operations that work on each token alone.
#include <algorithm>
#include <cmath>

#include "operations.h"

namespace anybit {

namespace {

// `body(step, row)`, for each row of `out`.
template <class Body>
Operation rowwise(Value out, Body body) {
    return [=](Step& step) {
        step.for_each_row(step.rows(out), [&step, &body](int64_t row) { body(step, row); });
    };
}

// Eight running sums, which compilers vectorize and which lose less than one would.
template <class Term>
float sum_of(int64_t count, Term term) {
    float sums[8] = {};
    int64_t i = 0;
    for (; i + 8 <= count; i += 8)
        for (int lane = 0; lane < 8; ++lane) sums[lane] += term(i + lane);
    for (; i < count; ++i) sums[0] += term(i);
    return ((sums[0] + sums[4]) + (sums[1] + sums[5])) +
           ((sums[2] + sums[6]) + (sums[3] + sums[7]));
}

}  // namespace

Operation embed(Weight table, int64_t first, bool by_position, float scale, Value out) {
    return rowwise(out, [=](const Step& step, int64_t row) {
        float* y = out.row(row);
        const int64_t index =
            std::max(0, (by_position ? step.positions : step.tokens)[row]) - first;
        if (index < 0 || index >= table.dense.rows) return void(std::fill_n(y, out.width, 0.0f));
        read_row(step.kernels, table, index, y);
        for (int64_t i = 0; i < out.width; ++i) y[i] *= scale;
    });
}

Operation substitute(Value given, Value x) {
    return rowwise(x, [=](const Step& step, int64_t row) {
        if (step.tokens[row] == kEmbedded) std::copy_n(given.row(row), x.width, x.row(row));
    });
}

Operation norm(Value x, const float* weight, const float* bias, int64_t size, float epsilon,
               bool centre, Value out) {
    return rowwise(out, [=](const Step&, int64_t row) {
        for (int64_t first = 0; first < out.width; first += size) {
            const float* __restrict in = x.row(row) + first;
            float* __restrict y = out.row(row) + first;
            const float mean =
                centre ? sum_of(size, [&](int64_t i) { return in[i]; }) / float(size) : 0;
            const float squares =
                sum_of(size, [&](int64_t i) { return (in[i] - mean) * (in[i] - mean); });
            const float inverse = 1 / std::sqrt(squares / float(size) + epsilon);
            for (int64_t i = 0; i < size; ++i) y[i] = (in[i] - mean) * inverse * weight[i];
            for (int64_t i = 0; bias && i < size; ++i) y[i] += bias[i];
        }
    });
}

Operation add(Value a, Value b, Value out) {
    return rowwise(out, [=](const Step&, int64_t row) {
        std::transform(a.row(row), a.row(row) + a.width, b.row(row), out.row(row),
                       std::plus<float>());
    });
}

Operation activate(Activation kind, Value x, Value gate, Value out) {
    return rowwise(out, [=](const Step& step, int64_t row) {
        step.kernels.layers.activate(kind, x.row(row), gate.data ? gate.row(row) : nullptr,
                                     out.row(row), out.width);
    });
}

Operation soft_cap(Value x, float cap, Value out) {
    return rowwise(out, [=](const Step& step, int64_t row) {
        step.kernels.layers.soft_cap(x.row(row), cap, out.row(row), out.width);
    });
}

Operation angles(const float* frequencies, std::vector<int> axes, float factor, Value out) {
    return rowwise(out, [=](const Step& step, int64_t row) {
        for (int64_t i = 0, half = out.width / 2; i < half; ++i) {
            const int32_t position =
                axes.empty() ? step.positions[row] : step.axis_positions[3 * row + axes[i]];
            const float angle = float(position) * frequencies[i];
            out.row(row)[i] = std::cos(angle) * factor;
            out.row(row)[half + i] = std::sin(angle) * factor;
        }
    });
}

Operation rope(Value x, Value angles, int64_t head_dim, int64_t first, bool interleaved,
               Value out) {
    return rowwise(out, [=](const Step&, int64_t row) {
        const int64_t half = angles.width / 2;
        const float *cosines = angles.row(row), *sines = cosines + half;
        if (angles.width < head_dim) std::copy_n(x.row(row), x.width, out.row(row));
        for (int64_t start = first; start < out.width; start += head_dim) {
            const float* __restrict in = x.row(row) + start;
            float* __restrict y = out.row(row) + start;
            const auto rotate = [&](int64_t stride, int64_t apart) {
                for (int64_t i = 0, at = 0; i < half; ++i, at += stride)
                    y[at] = in[at] * cosines[i] - in[at + apart] * sines[i];
                for (int64_t i = 0, at = 0; i < half; ++i, at += stride)
                    y[at + apart] = in[at + apart] * cosines[i] + in[at] * sines[i];
            };
            interleaved ? rotate(2, 1) : rotate(1, half);
        }
    });
}

Operation concat(std::vector<Value> inputs, Value out) {
    return rowwise(out, [=](const Step&, int64_t row) {
        float* y = out.row(row);
        for (const Value& x : inputs) y = std::copy_n(x.row(row), x.width, y);
    });
}

Operation top_k(Value keys, Value scores, int64_t group, Value choices, Value picked) {
    const int64_t k = choices.width / (keys.width / group);
    return rowwise(choices, [=](const Step&, int64_t row) {
        for (int64_t run = 0; run * group < keys.width; ++run) {
            // The best so far stay sorted, so most keys take one comparison.
            float *places = choices.row(row) + run * k, *best = picked.row(row) + run * k;
            for (int64_t i = 0; i < group; ++i) {
                const float given = keys.row(row)[run * group + i];
                const float key = std::isnan(given) ? -INFINITY : given;
                if (i >= k && key <= best[k - 1]) continue;
                int64_t rank = std::min(i, k - 1);
                for (; rank > 0 && key > best[rank - 1]; --rank)
                    best[rank] = best[rank - 1], places[rank] = places[rank - 1];
                best[rank] = key, places[rank] = float(i);
            }
            for (int64_t rank = 0; rank < k; ++rank)
                best[rank] = scores.row(row)[run * group + int64_t(places[rank])];
        }
    });
}

Operation call_out(Value x, std::function<void(int64_t)> call) {
    return [=](Step& step) {
        step.flush();
        call(step.rows(x));
    };
}

Operation select_outputs(Value x, Value out) {
    return [=](Step& step) {
        step.for_each_task(step.rows(out), [&](int64_t row) {
            std::copy_n(x.row(step.output_rows[row]), x.width, out.row(row));
        });
    };
}

}  // namespace anybit
