// Reductions within a warp.
#pragma once

namespace cutlass_ops {

// Merges the values of each kLanes neighbours.
template <int kLanes, class Value, class Merge>
__device__ __forceinline__ Value across_lanes(Value value, Merge merge) {
#pragma unroll
  for (int gap = kLanes / 2; gap > 0; gap /= 2) {
    value = merge(value, __shfl_xor_sync(~0u, value, gap));
  }
  return value;
}

}  // namespace cutlass_ops
