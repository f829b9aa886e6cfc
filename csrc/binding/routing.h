// Sends torch's own CUDA matrix products through the menu.
#pragma once

namespace cutlass_ops {

// Not thread-safe, as torch's dispatch table is not. `everything` also takes the calls that torch
// is expected to run faster. Call it again when batch invariance changes, which routes more ops.
void set_routing(bool on, bool everything);

}  // namespace cutlass_ops
