// Sends torch's own CUDA matrix products through the menu.
#pragma once

namespace cutlass_ops {

// Not thread-safe, as torch's dispatch table is not. `everything` also takes the calls that torch
// is expected to run faster.
void set_routing(bool on, bool everything);

// Who has this thread's calls stay with torch, to time them. Those of the tuner are not counted.
enum class Timer { none, inductor, tuner };

// Returns the earlier value.
Timer set_timer(Timer timer);

}  // namespace cutlass_ops
