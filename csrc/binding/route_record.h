// Counts the calls that routing has seen.
#pragma once

#include <map>
#include <tuple>

#include "binding/arguments.h"

namespace cutlass_ops {

// The op, dtype, batch, M, N and K, and then our kernel or else the reason why torch kept the call.
using Route = std::tuple<const char*, ScalarType, int64_t, int64_t, int64_t, int64_t, const Kernel*,
                         const char*>;

Route route_of(const char* op, const Arguments& arguments, const Kernel* kernel,
               const char* reason);

void count(const Route& route);

std::map<Route, int64_t> counted_routes(bool clear);

}  // namespace cutlass_ops
