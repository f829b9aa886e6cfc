// Everything that a call will do, as data.
#pragma once

#include "core/kernel.h"
#include "core/schedule.h"

namespace cutlass_ops {

// How a kernel reads one operand: in place, or from a copy in the workspace.
struct Source {
  Matrix matrix;
  int64_t workspace_offset = 0, bytes = 0;
  bool transposes = false;

  bool in_workspace() const { return bytes > 0; }
};

// All but `swap` describe the problem as the kernel sees it.
struct Plan : Schedule {
  const Kernel* kernel = nullptr;  // null when there is no product to compute
  bool swap = false;
  bool fused = false;     // whether one kernel takes the segments and the epilogue
  bool drawn = false;     // whether resident blocks draw their tiles from a counter
  bool mirrored = false;  // whether a last pass makes one triangle of the result from the other
  Source a, b;
  // Each pass copies and multiplies padded_k values of K, and adds to the result of the last.
  int passes = 1;
  int64_t padded_k = 0;
  Source partials;  // wide sums, from which a pass makes the result
  Source scratch;   // of stream-K, or for the edges of 8-bit groups
  int64_t workspace_bytes = 0;
  double microseconds = 0;  // the cost model's estimate
  bool tuned = false;

  // Of the operands as the call names them.
  const Source& callers_a() const { return swap ? b : a; }
  const Source& callers_b() const { return swap ? a : b; }

  Problem seen(const Problem& problem) const {
    return fused ? as_fused(problem) : swap ? swapped(unfused(problem)) : unfused(problem);
  }

  // What costs as much as a grouped problem is likely to: a batch of equal products, with the rows
  // that fill up each group's last tiles. Any other problem stays as it is.
  Problem likely(Problem problem, const Tile& tile, const Cluster& cluster) const;
};

// How `kernel` reads the operands, with no tile yet. The problem is the one that it
// sees. `whole_k` is that of a Request.
Plan sourced_plan(const Kernel& kernel, const Problem& problem, bool swap, bool whole_k);

// `sourced` with a tile and a cluster, and K in one slice.
Plan whole_plan(const Plan& sourced, const Tile& tile, const Cluster& cluster,
                const Problem& problem, const Device& device);

// `whole` with K in at most `slices` slices, each a whole number of tiles and none empty.
Plan sliced_plan(const Plan& whole, int64_t slices);

// The same, with the sums of several slices going through the workspace.
Plan split_plan(const Plan& whole, const Problem& problem, int64_t slices);

// `plan` with its sums going through the workspace.
Plan with_partials(Plan plan, const Problem& problem);

void append_to_workspace(Plan& plan, Source& source);

// Whether a view that is aligned as it lies would be copied just to change its order.
bool copies_needlessly(const Plan& plan, const Problem& problem);

// Output tiles of one K slice, counting those that only fill up a cluster.
int64_t tile_count(const Plan& plan, const Problem& problem);

}  // namespace cutlass_ops
