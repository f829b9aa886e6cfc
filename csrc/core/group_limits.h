// What the host and the Hopper kernel must agree on for grouped products.
#pragma once

#include "core/types.h"

namespace cutlass_ops {

// The kernel rounds the rows of groups up to this, in int32. See sm90/windows.cuh.
constexpr int kWindowStep = 1 << 24;
constexpr int64_t kMaxGroupedExtent = (int64_t{1} << 31) - kWindowStep;

// 8-bit operands lie along K, where no window can end a group. So the first and the last block of
// a group, if it shares them, are copied with zeros for the rest. The scratch has the rows of a and
// then the columns of b, each with these two blocks of every group.
constexpr int64_t edge_columns(int64_t groups) { return 2 * groups * kScaleBlock; }

}  // namespace cutlass_ops
