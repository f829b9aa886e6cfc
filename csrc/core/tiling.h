// The choices within a plan that follow from the kernel and the problem, with no search.
#pragma once

#include "core/plan.h"

namespace cutlass_ops {

// The kernel's own tile, or for a kernel that takes any, one that suits the problem.
Tile choose_tile(const Kernel& kernel, const Problem& problem, const Device& device);

// Sets the raster order and swizzle.
void choose_tile_order(Plan& plan, const Problem& problem, const Device& device);

}  // namespace cutlass_ops
