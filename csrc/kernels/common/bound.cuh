// What the Hopper kernel and the pass that adds up its slices both make of a bound in M.
#pragma once

#include "kernels/common/launch.h"

namespace cutlass_ops {

struct Bound {
  Bound() = default;
  explicit Bound(const Launch& launch)
      : end(launch.extras.bound),
        span(launch.tile.m * launch.cluster.m),
        across(ceil_div(launch.n, launch.tile.n * launch.cluster.n)),
        extent(launch.bounded == Bounded::in_m ? launch.m : launch.k),
        clusters(launch.resident_clusters),
        most_slices(launch.slices) {}

  __device__ uint32_t load() const { return max(0, min(__ldcg(end), extent)); }
  __device__ uint32_t tiles_down(uint32_t rows) const { return (rows + span - 1) / span; }
  __device__ uint32_t slices(uint32_t rows) const {
    return slices_to_fill(tiles_down(rows) * across, clusters, most_slices);
  }

  const int32_t* end = nullptr;
  uint32_t span, across;
  int extent, clusters, most_slices;
};

}  // namespace cutlass_ops
