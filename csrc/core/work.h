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

// The same for a deep pipeline, which overlaps them better.
template <class... Times>
double sharply_slowest(Times... times) {
  return std::sqrt(slowest((times * times)...));
}

// In microseconds. All but the start overlap. `power` is the energy over the card's power limit,
// to which it lowers its clock.
struct Times {
  double start = 0, math = 0, latency = 0, dram = 0, l2 = 0, power = 0;

  double total() const {
    const double unthrottled = start + slowest(math, latency, dram, l2);
    return power > 0 ? sharply_slowest(unthrottled, power) : unthrottled;
  }
};

// Multiply-adds per SM and cycle, of 8-bit, 16-bit or TF32 tensor cores.
double tensor_rate(const Device& device, DType dtype, Precision precision);

double bytes_of(const Matrix& matrix, double batch, double rows, double cols);

// How many more requests rows take that straddle cache lines.
double straddling(const Matrix& matrix);

// One block of a kernel whose threads both copy and multiply. Times are in cycles.
struct Block {
  double math;                        // of the math units
  double instructions, busiest_warp;  // all else, for all warps and for one
  double trips;                       // to memory, that the block waits for
  double l2_bytes;
  double resident, waves;
  double lone_math_cost = 1;  // with no other block to hide its stalls
};

// The product kernel of a plan. Members named for bytes or cycles are per tile.
struct Work {
  const Plan& plan;
  const Problem& problem;
  const Device& device;
  const Kernel& kernel = *plan.kernel;
  const Tile& tile = plan.tile;
  const Matrix& out = plan.partials.in_workspace() ? plan.partials.matrix : problem.d;
  const bool has_c = problem.has_c && !plan.partials.in_workspace();
  const double size = size_of(problem.dtype()), cycle = 1 / device.cycles_per_us;
  const double tiles = double(tile_count(plan, problem)) * plan.slices;
  // Of the busiest SM.
  const double turns = std::ceil(tiles / plan.blocks_per_cluster() / plan.resident_clusters);
  const double rows = std::min<double>(tile.m, problem.m);
  const double cols = std::min<double>(tile.n, problem.n);
  const double steps = ceil_div(plan.slice_k, tile.k), step_k = std::min<double>(tile.k, problem.k);
  const double rate = peak_rate();
  const double a_bytes = load_bytes(plan.a, kernel.layout_a, rows, step_k);
  const double b_bytes = load_bytes(plan.b, kernel.layout_b, step_k, cols);

  double peak_rate() const;
  double dram() const;
  // DRAM is slower with short runs of bytes, and with sectors that are written in parts.
  double tiled_dram_cost() const;

  double l2(double bytes_per_tile, double bytes_per_cycle = kL2BytesPerCycle) const {
    return tiles * bytes_per_tile / (bytes_per_cycle * device.sm_count) * cycle;
  }

  // In bytes, for `k` of K. Operands enter once, and each warp reads its rows and columns.
  double shared_traffic(double k) const {
    const double m = tile.m, n = tile.n;
    return (m + n + m * n / kernel.warp.m + m * n / kernel.warp.n) * k * size;
  }

  Times times_of(const Block& block) const;

  // Of one step. A short row takes as long as a whole sector or cache line.
  double load_bytes(const Source& source, Layout layout, double rows, double cols) const;
};

}  // namespace cutlass_ops::cost
