// The recurrent operations against float64, and whole against in pieces.
#include <algorithm>
#include <cmath>

#include "engine/recurrent.h"
#include "rows.h"

using namespace anybit;

namespace {

// `make(slots, first row, out)` gives the operation for a chunk. Returns its outputs.
template <class Make>
Rows run_both_ways(const Kernels& kernels, Random& random, int tokens, int64_t width,
                   int64_t state_size, Make make) {
    Floats states(3 * state_size, NAN);
    const auto advance = [&](Rows& out, int first, int count, int32_t source, Pairs saves) {
        Program program(kernels, {count, 0, 1, count, 1, 0, 3});
        program.append(make(StateSlots{states.data(), state_size}, first, out.from(first)), 0);
        const std::vector<int32_t> zeros(count);
        program.run({{zeros, 0, zeros, 0, 0, {}, source, std::move(saves)}}, 2, false);
    };
    Rows whole(tokens, width), pieces(tokens, width);
    advance(whole, 0, tokens, kNoSlot, {});
    for (int first = 0, count, source = kNoSlot; first < tokens; first += count) {
        count = std::min(tokens - first, 1 + random.below(random.below(2) ? 2 : 20));
        const int slot = random.below(2);
        Pairs saves{{count, slot}};
        if (count > 1) saves.push_back({1 + random.below(count - 1), 2});
        advance(pieces, first, count, source, saves);
        source = slot;
    }
    require(whole.data == pieces.data, "a recurrence ignores how tokens are cut");
    return whole;
}

void check_convolution(const Kernels& kernels, Random& random) {
    const int tokens = 1 + random.below(20), channels = 1 + random.below(600);
    const int taps = 1 + random.below(5);
    const bool silu = random.below(2);
    Rows x(tokens, channels, random), weight(taps, channels, random), bias(1, channels, random);
    const auto make = [&](StateSlots slots, int first, Value out) {
        return convolution(slots, weight.data.data(), bias.data.data(), taps, silu, x.from(first),
                           out);
    };
    const Rows y =
        run_both_ways(kernels, random, tokens, channels, std::max(1, taps - 1) * channels, make);
    for (int t = 0; t < tokens; ++t)
        for (int i = 0; i < channels; ++i) {
            double sum = bias.at(0, i);
            for (int back = 0; back < taps && back <= t; ++back)
                sum += weight.at(taps - 1 - back, i) * x.at(t - back, i);
            if (silu) sum /= 1 + std::exp(-sum);
            require(std::fabs(y.at(t, i) - sum) < 1e-5, "a convolution");
        }
}

void check_scan(const Kernels& kernels, Random& random, bool is_delta_rule) {
    const int tokens = 1 + random.below(50), group = 1 + random.below(2);
    const int heads = group * (1 + random.below(2));
    const int key_dim = 1 + random.below(40), value_dim = 1 + random.below(70);
    Rows q(tokens, heads / group * key_dim, random), k(tokens, q.width, random);
    Rows v(tokens, heads * value_dim, random), d(1, heads, random);
    Rows log_decay(tokens, heads, random), rate(tokens, heads, random), a(1, heads, random);
    for (float& each : rate.data) each = std::fabs(each) / 2;
    for (Rows* rows : {&log_decay, &a})
        for (float& each : rows->data) each *= -each;
    const auto make = [&](StateSlots slots, int t, Value out) {
        return is_delta_rule ? delta_rule(slots, key_dim, q.from(t), k.from(t), v.from(t),
                                          log_decay.from(t), rate.from(t), out)
                             : mamba2(slots, key_dim, a.data.data(), d.data.data(), q.from(t),
                                      k.from(t), v.from(t), rate.from(t), out);
    };
    const int strips = heads * ((value_dim + kStripColumns - 1) / kStripColumns);
    const Rows y =
        run_both_ways(kernels, random, tokens, v.width, strips * strip_floats(key_dim), make);

    for (int col = 0; col < v.width; ++col) {
        const int head = col / value_dim, first = head / group * key_dim;
        std::vector<double> state(key_dim);
        for (int t = 0; t < tokens; ++t) {
            const double decay =
                std::exp(is_delta_rule ? log_decay.at(t, head) : rate.at(t, head) * a.at(0, head));
            double qq = 1e-6, kk = 1e-6, recalled = 0, sum = 0;
            for (int i = 0; i < key_dim; ++i) {
                const double query = q.at(t, first + i), key = k.at(t, first + i);
                qq += query * query, kk += key * key, recalled += key * (state[i] *= decay);
            }
            double change = v.at(t, col);
            if (is_delta_rule) change = (change - recalled / std::sqrt(kk)) / std::sqrt(kk);
            for (int i = 0; i < key_dim; ++i) {
                state[i] += k.at(t, first + i) * rate.at(t, head) * change;
                sum += q.at(t, first + i) * state[i];
            }
            sum =
                is_delta_rule ? sum / std::sqrt(qq * key_dim) : sum + d.at(0, head) * v.at(t, col);
            require(std::fabs(y.at(t, col) - sum) < (is_delta_rule ? 1e-5 : 2e-4), "a scan");
        }
    }
}

}  // namespace

void check_recurrent(const Kernels& kernels, Random& random) {
    check_convolution(kernels, random);
    check_scan(kernels, random, true);
    check_scan(kernels, random, false);
}
