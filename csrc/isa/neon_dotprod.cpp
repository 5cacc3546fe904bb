// Armv8.2 with the dot product: Apple M1, Graviton 2, Raspberry Pi 5.
#include "neon.h"

namespace anybit {

extern const Kernels neon_dotprod_kernels = kernels_for<Neon>();

}  // namespace anybit
