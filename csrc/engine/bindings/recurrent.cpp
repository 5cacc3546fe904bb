// The recurrent operations, in the Python module.
#include "../recurrent.h"

#include "handle.h"

namespace anybit {

void bind_recurrent(nb::module_& module) {
    module.attr("MAX_TAPS") = kMaxTaps;
    module.attr("STRIP_COLUMNS") = kStripColumns;
    module.def("convolution", [](StateSlots slots, Address weight, Address bias, int taps,
                                 bool silu, Value x, Value out) {
        return Handle{convolution(slots, at<float>(weight), at<float>(bias), taps, silu, x, out)};
    });
    module.def("delta_rule", handle_of(delta_rule));
    module.def("mamba2", [](StateSlots slots, int state_size, Address a, Address d, Value c,
                            Value b, Value x, Value dt, Value out) {
        return Handle{mamba2(slots, state_size, at<float>(a), at<float>(d), c, b, x, dt, out)};
    });
}

}  // namespace anybit
