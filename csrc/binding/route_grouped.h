// Routes torch's _grouped_mm.
#pragma once

namespace cutlass_ops {

void set_grouped_routing(bool on);

}  // namespace cutlass_ops
