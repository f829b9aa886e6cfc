// Counts the calls that routing has seen.
#pragma once

#include <map>
#include <tuple>

#include "binding/call/arguments.h"

namespace cutlass_ops {

// The op, dtype, batch, M, N and K, and then our kernel or else the reason why torch kept the call.
using Route = std::tuple<const char*, ScalarType, int64_t, int64_t, int64_t, int64_t, const Kernel*,
                         const char*>;

Route route_of(const char* op, const Arguments& arguments, const Kernel* kernel,
               const char* reason);

struct Count {
  int64_t calls = 0;
  std::vector<std::pair<TuningKey, int64_t>> problems;  // with their calls
};

void count(const Route& route, const std::optional<Problem>& problem);

std::map<Route, Count> counted_routes(bool clear);

}  // namespace cutlass_ops
