// Everything that a call will do, as data.
#pragma once

#include "core/kernel.h"
#include "core/staging.h"

namespace cutlass_ops {

constexpr int kCacheLineBytes = 128;

// How a kernel reads one operand: in place, or from a copy in the workspace.
struct Source {
  Matrix matrix;
  int64_t workspace_offset = 0, bytes = 0;
  bool transposes = false;

  bool repacked() const { return bytes > 0; }
};

// All but `swap` describe the problem as the kernel sees it, that is, after the swap.
struct Plan {
  const Kernel* kernel = nullptr;  // null when there is no product to compute
  bool swap = false;
  Source a, b;
  int64_t padded_k = 0;
  Tile tile;
  Cluster cluster;
  int resident_clusters = 0;
  int slices = 1;
  int64_t slice_k = 0;
  Source partials;
  StreamK stream_k;
  Source scratch;
  Staging staging;
  Raster raster = Raster::along_n;
  int swizzle = 1;
  bool streams_result = false;  // whether L2 is to drop the result before anything else
  int64_t workspace_bytes = 0;
  double microseconds = 0;  // the cost model's estimate
  bool tuned = false;

  Problem seen(const Problem& problem) const { return swap ? swapped(problem) : problem; }

  bool can_fuse(Direction direction) const {
    return kernel && kernel->fuses && !swap && slices == 1 &&
           (kernel->layout_b == Layout::row) == (direction == Direction::backward);
  }
};

// How `kernel` reads the operands, with no tile yet. The problem is already swapped, if it is to
// be. `whole_k` is that of a Request.
Plan sourced_plan(const Kernel& kernel, const Problem& problem, bool swap, bool whole_k);

// `sourced` with a tile and a cluster, and K in one slice.
Plan whole_plan(const Plan& sourced, const Tile& tile, const Cluster& cluster,
                const Problem& problem, const Device& device);

// `whole` with K in at most `slices` slices, each a whole number of tiles and none empty.
Plan split_plan(const Plan& whole, const Problem& problem, int64_t slices);

// `plan` with the tiles of its last, partial wave shared among up to `ways` clusters each.
Plan stream_k_plan(const Plan& plan, const Problem& problem, int ways);

// Whether a view that is aligned as it lies would be copied just to change its order.
bool copies_needlessly(const Plan& plan, const Problem& problem);

// Output tiles of one K slice, counting those that only fill up a cluster.
int64_t tile_count(const Plan& plan, const Problem& problem);

}  // namespace cutlass_ops
