// The AdamW kernel against the same step in float64.
#include <cmath>

#include "check.h"
#include "training.h"

using namespace anybit;

void check_adamw(const Kernels& kernels, Random& random) {
    const int count = 1 + random.below(40000), blocks = (count + kMomentBlock - 1) / kMomentBlock;
    Floats weights(count), gradients(count), scales(2 * blocks);
    std::vector<int8_t> means(count);
    std::vector<uint8_t> roots(count);
    for (auto& scale : scales) scale = 1.5f + random.unit();
    std::vector<double> mean(count), root(count), wanted(count);
    for (int i = 0; i < count; ++i) {
        const double g = gradients[i] = random.unit(), w = weights[i] = random.unit();
        const double m = (means[i] = int8_t(random.below(255) - 127)) / 127.0;
        const double r = (roots[i] = uint8_t(1 + random.below(255))) / 255.0;
        const float* scale = &scales[i / kMomentBlock * 2];
        mean[i] = 0.75 * m * std::fabs(m) * scale[0] + 0.25 * g;
        root[i] = std::sqrt(0.875 * std::pow(r * r * scale[1], 2) + 0.125 * g * g);
        wanted[i] = w * 0.5 - 0.125 * mean[i] / (root[i] + 0.25);
    }
    adamw_step(kernels,
               {weights.data(), gradients.data(), means.data(), roots.data(), scales.data(), count,
                0.75f, 0.25f, 0.875f, 0.125f, 0.5f, 0.125f, 0.25f, 0.3f},
               2);
    for (int i = 0; i < count; ++i) {
        const float* scale = &scales[i / kMomentBlock * 2];
        const double m = std::copysign(127 * std::sqrt(std::fabs(mean[i]) / scale[0]), mean[i]);
        require(std::fabs(weights[i] - wanted[i]) < 1e-5, "AdamW's step");
        require(std::fabs(means[i] - m) < 1.05, "the mean's code");
        require(std::fabs(roots[i] - 255 * std::sqrt(root[i] / scale[1])) < 1.05,
                "the root's code");
    }
}
