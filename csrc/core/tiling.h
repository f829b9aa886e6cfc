// The choices within a plan that follow from the kernel and the problem.
#pragma once

#include <vector>

#include "core/plan.h"

namespace cutlass_ops {

bool operator!=(const Tile& left, const Tile& right);

// The kernel's own tile, or for a kernel that takes any, the few that suit the problem.
std::vector<Tile> tile_choices(const Plan& plan, const Problem& problem, const Device& device);

// The shapes of cluster that are worth weighing for the kernel's tile. The first is one block.
std::vector<Cluster> cluster_choices(const Kernel& kernel, const Problem& problem,
                                     const Device& device);

// What a packed or streaming kernel keeps in shared memory for this tile.
Staging staging_of(const Plan& plan, const Problem& problem, const Tile& tile);

// Sets the raster order and swizzle.
void choose_tile_order(Plan& plan, const Problem& problem, const Device& device);

}  // namespace cutlass_ops
