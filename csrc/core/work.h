// What every kernel family's cost model starts from, and what it returns.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/cost_constants.h"
#include "core/plan.h"

namespace cutlass_ops::cost {

constexpr int kSectorBytes = 32, kWarp = 32;

// A maximum that is a little higher when limits are close, since they never overlap perfectly.
template <class... Times>
double slowest(Times... times) {
  return std::cbrt(((times * times * times) + ...));
}

// In microseconds. All but the start overlap.
struct Times {
  double start = 0, math = 0, latency = 0, dram = 0, l2 = 0;

  double total() const { return start + slowest(math, latency, dram, l2); }
};

// Multiply-adds per SM and cycle.
double peak_rate(const Kernel& kernel, const Device& device);

double bytes_of(const Matrix& matrix, double batch, double rows, double cols);

// How many more requests lines take that straddle cache lines.
double straddling(const Matrix& matrix);

// One block of a kernel whose threads both copy and multiply. Times are in cycles.
struct Block {
  double math;                        // of the math units
  double instructions, busiest_warp;  // all else, for all warps and for one
  double trips;                       // to memory, that the block waits for
  double l2_bytes;
  double resident, waves;
};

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
  const double rate = peak_rate(kernel, device);
  const double a_bytes = load_bytes(plan.a, kernel.layout_a, rows, depth);
  const double b_bytes = load_bytes(plan.b, kernel.layout_b, depth, cols);

  double dram() const;

  double l2(double bytes_per_tile) const {
    return tiles * bytes_per_tile / (kL2BytesPerCycle * device.sm_count) * cycle;
  }

  // In bytes, for `k` of K. Operands enter once, and each warp or wgmma reads its rows and columns.
  double shared_traffic(double k) const {
    const double m = tile.m, n = tile.n;
    return (m + n + m * n / kernel.warp.m + m * n / kernel.warp.n) * k * size;
  }

  Times times_of(const Block& block) const;

  // Of one step. A short line takes as long as a whole sector or cache line.
  double load_bytes(const Source& source, Layout layout, double rows, double cols) const;
};

Times wgmma_times(const Work& work);
Times tiled_times(const Work& work);
Times staged_times(const Work& work);
Times direct_times(const Work& work);

}  // namespace cutlass_ops::cost
