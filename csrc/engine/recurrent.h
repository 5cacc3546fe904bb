// The operations that carry a state from token to token. anybit/ir/recurrent.py describes them, and
// checks their widths.
#pragma once

#include "step.h"

namespace anybit {

// weight: [taps][channels]
Operation convolution(StateSlots slots, const float* weight, const float* bias, int taps, bool silu,
                      Value x, Value out);
Operation delta_rule(StateSlots slots, int key_dim, Value q, Value k, Value v, Value log_decay,
                     Value beta, Value out);
Operation mamba2(StateSlots slots, int state_size, const float* a, const float* d, Value c, Value b,
                 Value x, Value dt, Value out);

}  // namespace anybit
