// Sends torch's own CUDA matrix products through the menu.
#pragma once

namespace cutlass_ops {

// Not thread-safe, as torch's dispatch table is not. `everything` also takes the calls that torch
// is expected to run faster. Call it again when batch invariance changes, which routes more ops.
void set_routing(bool on, bool everything);

// Its parts, each in a file of its own.
void set_matrix_routing(bool on);
void set_vector_routing(bool on);
void set_grouped_routing(bool on);
void set_scaled_routing(bool on);
void set_linear_override(bool on);

}  // namespace cutlass_ops
