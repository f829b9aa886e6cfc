// What every kernel family's cost model starts from, and what it returns.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/cost_constants.h"
#include "core/plan.h"

namespace cutlass_ops::cost {

// A maximum that is a little higher when limits are close, since they never overlap perfectly.
template <class... Times>
double slowest(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

// In microseconds. All but the start overlap.
struct Times {
  double start = 0, math = 0, latency = 0, dram = 0, l2 = 0, power = 0;

  double total() const { return start + slowest(math, latency, dram, l2, power); }
};

// Multiply-adds per SM and cycle.
double peak_rate(const Kernel& kernel, const Device& device);

double bytes_of(const Matrix& matrix, double batch, double rows, double cols);

// The product kernel of a plan. Members named for bytes or cycles are per tile.
struct Work {
  const Plan& plan;
  const Problem& problem;
  const Device& device;
  const Kernel& kernel = *plan.kernel;
  const Tile& tile = plan.tile;
  const Matrix& out = plan.slices > 1 ? plan.partials.matrix : problem.d;
  const bool has_c = problem.has_c && plan.slices == 1;
  const double size = size_of(problem.dtype()), cycle = 1 / device.cycles_per_us;
  const double tiles = double(tile_count(plan, problem)) * plan.slices;
  // Of the busiest SM.
  const double turns = std::ceil(tiles / plan.cluster.size() / plan.resident_clusters);
  const double rows = std::min<double>(tile.m, problem.m);
  const double cols = std::min<double>(tile.n, problem.n);
  const double steps = ceil_div(plan.slice_k, tile.k), depth = std::min<double>(tile.k, problem.k);
  const double step_math =
      double(tile.m) * tile.n * tile.k / peak_rate(kernel, device) / kernel.efficiency;
  const double a_bytes = load_bytes(plan.a, kernel.layout_a, rows, depth);
  const double b_bytes = load_bytes(plan.b, kernel.layout_b, depth, cols);

  double dram() const;

  double l2(double bytes_per_tile) const {
    return tiles * bytes_per_tile / (kL2BytesPerCycle * device.sm_count) * cycle;
  }

  // While SMs have room, the next kernel can set itself up beside this one.
  double crowding(double full) const { return std::min(1.0, tiles / (device.sm_count * full)); }

  // Memory serves slices that share nothing unevenly, and the slowest sets the time.
  double unfairness(double cost) const {
    const double own = problem.batch * plan.slices / tiles;
    return plan.slices > 1 ? 1 + cost * own * own * crowding(1) : 1;
  }

  // Of one step. Lines that straddle cache lines, or are very short, take more requests.
  double load_bytes(const Source& source, Layout layout, double rows, double cols) const;
};

Times wgmma_times(const Work& work);
Times tiled_times(const Work& work);
Times staged_times(const Work& work);
Times direct_times(const Work& work);

}  // namespace cutlass_ops::cost
