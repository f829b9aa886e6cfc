// What the host and the Hopper kernel must agree on for grouped products.
#pragma once

#include <cstdint>

namespace cutlass_ops {

// The kernel rounds the rows of groups up to this, in int32. See sm90/windows.cuh.
constexpr int kWindowStep = 1 << 24;
constexpr int64_t kMaxGroupedExtent = (int64_t{1} << 31) - kWindowStep;

}  // namespace cutlass_ops
