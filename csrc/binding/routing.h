// Sends torch's own CUDA matrix products through the menu.
#pragma once

namespace cutlass_ops {

// Not thread-safe, as torch's dispatch table is not. `everything` also takes the calls that torch
// is expected to run faster.
void set_routing(bool on, bool everything);

// While it is set, this thread's calls stay with torch. Returns the earlier value.
bool set_timed_by_inductor(bool timed);

// The same, but the calls are not counted.
bool set_bypassed(bool bypassed);

}  // namespace cutlass_ops
