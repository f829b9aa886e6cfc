#include "core/tiling.h"

#include <algorithm>
#include <cmath>

namespace cutlass_ops {
namespace {

// Lanes share an element until each has one round of loads left, or the GPU is full.
Tile direct_tile(const Problem& problem, const Device& device) {
  const double elements = double(problem.batch) * problem.m * problem.n;
  int lanes = 1;
  while (lanes < 32 && lanes * 8 < problem.k && elements * lanes < device.sm_count * 1024) {
    lanes *= 2;
  }
  return {1, 1, lanes};
}

}  // namespace

Tile choose_tile(const Kernel& kernel, const Problem& problem, const Device& device) {
  return kernel.kind == Kind::direct ? direct_tile(problem, device) : kernel.tile;
}

// The tiles that run together read least when they form a square. Bands run along the longer side,
// so that the larger operand is read the fewest times.
void choose_tile_order(Plan& plan, const Problem& problem, const Device& device) {
  const Kernel& kernel = *plan.kernel;
  const double height = plan.tile.m * kernel.cluster_m, width = plan.tile.n * kernel.cluster_n;
  const double side =
      std::sqrt(double(device.sm_count) * kernel.blocks_per_sm * plan.tile.m * plan.tile.n);
  const bool along_m = problem.m >= problem.n;
  const double breadth = along_m ? problem.n : problem.m;
  const double bands = std::max(1.0, std::round(breadth / side));
  plan.raster = along_m ? Raster::along_m : Raster::along_n;
  plan.swizzle = std::ceil(std::ceil(breadth / (along_m ? width : height)) / bands);
}

}  // namespace cutlass_ops
