// Sends torch's own CUDA matrix products through the menu.
#pragma once

#include <map>
#include <tuple>

#include "core/kernel.h"

namespace cutlass_ops {

// Not thread-safe, as torch's dispatch table is not.
void set_routing(bool on);

// The op, dtype, batch, M, N, K and kernel of routed calls, and how many there were.
using Route = std::tuple<const char*, DType, int64_t, int64_t, int64_t, int64_t, const Kernel*>;
std::map<Route, int64_t> routed_calls(bool clear);

}  // namespace cutlass_ops
