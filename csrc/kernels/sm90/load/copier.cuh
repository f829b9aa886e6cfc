// Two spare warps can copy into each stage what TMA cannot load. This does none of that, and has
// the defaults of the classes that do.
#pragma once

#include "cutlass_ops/detail/async_copy.cuh"
#include "kernels/common/launch.h"
#include "kernels/sm90/work_queue.cuh"

namespace cutlass_ops::sm90 {

constexpr int kCopyingWarps = 2;

struct NoCopier {
  struct Storage {};  // besides the stages

  NoCopier() = default;
  explicit NoCopier(const Launch&) {}

  __host__ __device__ static constexpr bool in_use() { return false; }

  template <class Ring>
  __device__ void load(const WorkTile&, int /*first_row*/, int /*warp*/, Storage&, Ring&) const {}
};

}  // namespace cutlass_ops::sm90
