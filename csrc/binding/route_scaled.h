// Routes torch's 8-bit products.
#pragma once

namespace cutlass_ops {

void set_scaled_routing(bool on);

}  // namespace cutlass_ops
