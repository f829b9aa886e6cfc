#include "core/families/wgmma_cost.h"

#include <numeric>

namespace cutlass_ops::cost {
namespace {

// About so many neighbouring SMs have their requests for a cache line merged.
constexpr double kNeighbours = 32;

// The sums of a large ping-pong tile take most of a thread's registers.
bool has_few_registers(const Work& w, bool pingpong) {
  return pingpong && w.tile.m * w.tile.n > 128 * 128;
}

// A warp stages subtiles of 16 rows of a cache line. TMA moves them for nothing.
double epilogue_cycles(const Work& w, bool pingpong) {
  const double width = kCacheLineBytes / size_of(w.out.dtype);
  const bool by_rows = w.out.col_stride == 1, aligned = strides_aligned(w.out, kVectorBytes);
  const bool by_tma = by_rows && aligned && w.tile.n >= width &&
                      w.problem.n * size_of(w.out.dtype) % kVectorBytes == 0;
  double moves = by_tma                                          ? 0
                 : by_rows || (w.out.row_stride == 1 && aligned) ? 1
                                                                 : kElementSubtileCost;
  // A fusing epilogue keeps a bias in registers.
  if (const Matrix& c = w.problem.c;
      w.has_c && !(by_tma && w.kernel.fuses() && c.row_stride == 0)) {
    moves += c.col_stride != 1 || c.dtype != w.out.dtype ? kElementSubtileCost * kElementFetchCost
             : strides_aligned(c, kVectorBytes)          ? 1
                                                         : 2;
  }
  if (has_few_registers(w, pingpong)) moves *= kFewRegistersCost;
  const double groups = pingpong ? 1 : 2, strip = 64 * groups;
  const double all = w.tile.m / strip * std::ceil(w.tile.n / width);
  const double inside = std::ceil(w.rows / strip) * std::max(0.5, w.cols / width);
  return kTileCycles + groups * (all * kSubtileCycles + inside * moves * kVectorSubtileCycles);
}

// One operand: a along M, or b along N.
struct Side {
  const Matrix& matrix;
  double extent, bytes;  // of the whole problem, and of one step
  int tile, in_cluster;
  bool along_k;

  double tiles() const { return std::ceil(extent / tile); }
  double clusters() const { return std::ceil(tiles() / in_cluster); }
};

// What an operand asks of the memory system in each step of a tile.
struct Loads {
  double l2_bytes, issue, queue;
};

// The blocks along `other` share it, and `neighbours` of their clusters are near each other.
Loads loads_of(const Work& w, const Side& own, const Side& other, double neighbours) {
  // Requests that are multicast are not merged.
  const double merged =
      strides_aligned(own.matrix, kCacheLineBytes) * kMergedByNeighbour * (neighbours - 1);
  const double sharers = other.in_cluster > 1 ? other.in_cluster : 1 + merged;
  // TMA moves up to a cache line at a time, also in the part of a box that is outside the matrix.
  const int breadth = own.tile * w.size, row_bytes = std::gcd(breadth, kCacheLineBytes);
  const double box_rows = own.along_k ? own.tile * std::ceil(w.tile.k * w.size / kCacheLineBytes)
                                      : w.tile.k * breadth / row_bytes;
  const double box = own.along_k ? own.tile / other.in_cluster : row_bytes / w.size;
  const double overhang = std::ceil(own.extent / box) * box - own.extent;
  const double outside = overhang / (own.extent < box ? box : own.tiles() * own.tile);
  const double straddle = straddling(own.matrix);
  // Clusters that all read the same few cache lines queue for them.
  const double spread =
      std::min<double>(own.tile, own.extent) * w.problem.k * w.size / kCacheLineBytes;
  const double readers = std::min<double>(other.clusters(), w.plan.resident_clusters);
  return {own.bytes / sharers,
          kTmaRowCycles * box_rows / other.in_cluster * straddle * straddle *
              (1 + kAddedOutside * outside),
          kQueueCycles * own.bytes * readers / std::max(1.0, spread)};
}

double math_cycles(const Work& w, bool pingpong) {
  const double cycles = double(w.tile.m) * w.tile.n * w.tile.k / w.rate;
  const bool from_registers = w.size == 4 && w.kernel.layout_a == Layout::col;
  return std::max(cycles, kRegisterFedStepCycles * from_registers) *
         (1 + kAddedByFewRegisters * has_few_registers(w, pingpong));
}

}  // namespace

Times wgmma_times(const Work& w, bool pingpong) {
  const Plan& plan = w.plan;
  const Side down{plan.a.matrix, double(w.problem.m), w.a_bytes,
                  w.tile.m,      plan.cluster.m,      w.kernel.layout_a == Layout::row};
  const Side across{plan.b.matrix, double(w.problem.n), w.b_bytes,
                    w.tile.n,      plan.cluster.n,      w.kernel.layout_b == Layout::col};
  const bool along_m = plan.raster == Raster::along_m;
  // Neighbouring clusters lie across a band, and those that are left over in its next rows.
  const double near = kNeighbours / plan.cluster.size(),
               abreast = std::min<double>(plan.swizzle, near);
  const double behind = std::min(near / abreast, (along_m ? down : across).clusters());
  const Loads a = loads_of(w, down, across, along_m ? abreast : behind);
  const Loads b = loads_of(w, across, down, along_m ? behind : abreast);
  const double step =
      slowest(math_cycles(w, pingpong), kSharedByteCycles * w.shared_traffic(w.tile.k),
              a.issue + b.issue, a.queue + b.queue, kLatencyCycles / (std::max(plan.stages, 4) - 1),
              kSignalCycles * (plan.cluster.m + plan.cluster.n - 2)) *
      (1 + kAddedByLockstep * std::log2(plan.cluster.size()));
  const double loop = w.steps * step * (1 + kAddedByCooperating * !pingpong),
               store = epilogue_cycles(w, pingpong);
  double cycles =
      pingpong ? loop + store + (w.turns - 1) * slowest(loop, store) : w.turns * (loop + store);
  if (const auto& [shared, shares] = plan.stream_k; shared > 0) {
    cycles +=
        kStreamKCycles * (1 + ceil_div(shares, shared)) - loop * (1 - double(shared) / shares);
  }

  // Large clusters that leave the GPU half empty crowd into a few groups of SMs.
  const bool fills = 2 * w.tiles > w.device.sm_count, crowds = !fills && plan.cluster.size() > 2;
  return {kWgmmaStart + kFirstStepCost * step * w.cycle + kWgmmaFullStart * fills, cycles * w.cycle,
          0, w.dram() * (1 + kAddedByCrowding * crowds), w.l2(w.steps * (a.l2_bytes + b.l2_bytes))};
}

}  // namespace cutlass_ops::cost
