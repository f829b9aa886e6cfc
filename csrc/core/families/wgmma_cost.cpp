#include "core/families/wgmma_cost.h"

#include <numeric>

namespace cutlass_ops::cost {
namespace {

// About so many neighbouring SMs have their requests for a cache line merged.
constexpr double kNeighbours = 32;

// The sums of the largest tiles take most of a thread's registers.
bool has_few_registers(const Work& w, bool pingpong) {
  return w.kernel.tile.m * w.kernel.tile.n > 128 * (pingpong ? 128 : 256);
}

// A warp stages subtiles of 16 rows of a cache line. TMA moves them for nothing.
double epilogue_cycles(const Work& w, bool pingpong) {
  const Matrix& c = w.problem.c;
  const int size = size_of(w.out.dtype), width = kCacheLineBytes / size;
  const bool by_rows = w.out.col_stride == 1, aligned = strides_aligned(w.out, kVectorBytes);
  const bool by_tma = aligned && (by_rows ? w.problem.n : w.problem.m) * size % kVectorBytes == 0 &&
                      (by_rows || (w.out.row_stride == 1 && (!w.has_c || c.col_stride == 0)));
  const double own_width = w.kernel.warp.n * w.tile.n / w.kernel.tile.n;
  const double across = std::ceil(own_width / width), partial = across - int(own_width / width);
  double moves = by_tma
                     ? (by_rows ? kPartialSubtileCost * partial / across : kTransposedSubtileCost)
                 : by_rows || (w.out.row_stride == 1 && aligned) ? 1
                                                                 : kElementSubtileCost;
  // A fusing epilogue keeps a bias in registers, and so does one that transposes.
  const bool whole_width = w.tile.n == w.kernel.tile.n && !w.plan.joined;
  if (w.has_c &&
      !(by_tma && (!by_rows || (w.kernel.fuses() && whole_width && c.row_stride == 0)))) {
    moves += c.dtype != w.out.dtype || c.col_stride > 1 ? kElementSubtileCost * kElementFetchCost
             : c.col_stride == 1 && strides_aligned(c, kVectorBytes) ? kVectorFetchCost
                                                                     : 2 * kVectorFetchCost;
  }
  if (has_few_registers(w, pingpong)) moves *= kFewRegistersCost;
  const double groups = pingpong ? 1 : 2, all = w.tile.m / 64 * (w.tile.n / own_width) * across;
  const double inside = all * std::max(0.25, w.rows * w.cols / (w.tile.m * w.tile.n));
  const double deferred = !pingpong && own_width == 256 && moves == 0 && size == 2;
  return kTileCycles + all * kSubtileCycles * (deferred ? kDeferredCost : 1) +
         inside * moves * kVectorSubtileCycles * (groups == 2 ? kSharedMoveCost : 1);
}

// One operand: a along M, or b along N.
struct Side {
  const Matrix& matrix;
  double extent, bytes;  // of the whole problem, and of one step
  int tile, width;       // of a block, and of one wgmma
  int in_cluster;
  bool along_k;

  double tiles() const { return std::ceil(extent / tile); }
  double clusters() const { return std::ceil(tiles() / in_cluster); }
};

// What an operand asks of the memory system in each step of a tile.
struct Loads {
  double l2_bytes, instructions, issue, arrival, queue;
};

// The blocks along `other` share it, and `neighbours` of their clusters are near each other.
Loads loads_of(const Work& w, const Side& own, const Side& other, double neighbours) {
  // Requests that are multicast are not merged.
  const double merged =
      strides_aligned(own.matrix, kCacheLineBytes) * kMergedByNeighbour * (neighbours - 1);
  const double sharers = other.in_cluster > 1 ? other.in_cluster : 1 + merged;
  // TMA moves one row of a box at a time, and leaves out what is past the matrix.
  const int size = w.size,
            row_bytes = own.along_k ? kCacheLineBytes : std::gcd(own.width * size, kCacheLineBytes);
  const double breadth = std::min<double>(own.tile, own.extent);
  const double boxes =
      own.along_k ? w.tile.k * size / kCacheLineBytes : std::ceil(breadth * size / row_bytes);
  const double rows = boxes * (own.along_k ? breadth : w.tile.k);
  const double outside = own.along_k ? 0 : 1 - breadth * size / (boxes * row_bytes);
  const double straddle = straddling(own.matrix);
  // Clusters that all read the same few cache lines queue for them.
  const double spread = breadth * w.problem.k * w.size / kCacheLineBytes;
  const double readers = std::min<double>(other.clusters(), w.plan.resident_clusters);
  return {
      own.bytes / sharers, boxes,
      kTmaRowCycles * rows / other.in_cluster * straddle * straddle * (1 + kAddedOutside * outside),
      kArrivingRowCycles * rows * (row_bytes < kCacheLineBytes ? kShortRowCost : 1) * straddle,
      kQueueCycles * own.bytes * readers / std::max(1.0, spread)};
}

double math_cycles(const Work& w, bool pingpong) {
  const double cycles = double(w.tile.m) * w.tile.n * w.tile.k / w.rate;
  const bool from_registers = w.size == 4 && w.kernel.layout_a == Layout::col;
  return kWgmmaCost * cycles + kRegisterFedStepCycles * from_registers / (2 - pingpong) +
         (pingpong ? kPingpongStepCycles : kCooperativeStepCycles);
}

}  // namespace

Times wgmma_times(const Work& w, bool pingpong) {
  const Plan& plan = w.plan;
  const int width = w.kernel.warp.n * w.tile.n / w.kernel.tile.n;
  const Side down{plan.a.matrix,
                  double(w.problem.m),
                  w.a_bytes,
                  w.tile.m,
                  w.kernel.warp.m,
                  plan.cluster.m,
                  w.kernel.layout_a == Layout::row};
  const Side across{plan.b.matrix,
                    double(w.problem.n),
                    w.b_bytes,
                    w.tile.n,
                    width,
                    plan.cluster.n,
                    w.kernel.layout_b == Layout::col};
  const bool along_m = plan.raster == Raster::along_m;
  // Neighbouring clusters lie across a band, and those that are left over in its next rows.
  const double near = kNeighbours / plan.blocks_per_cluster(),
               abreast = std::min<double>(plan.swizzle, near);
  const double behind = std::min(near / abreast, (along_m ? down : across).clusters());
  const Loads a = loads_of(w, down, across, along_m ? abreast : behind);
  const Loads b = loads_of(w, across, down, along_m ? behind : abreast);
  const double products = double(w.tile.m) * w.tile.n * w.tile.k;
  const double read = products * w.size * (1.0 / w.kernel.warp.m + 1.0 / width);
  const double written = (w.tile.m + w.tile.n) * w.tile.k * w.size;
  const double peers = plan.cluster.m + plan.cluster.n - 2;
  const double step =
      sharply_slowest(
          math_cycles(w, pingpong), kSharedByteCycles * read + kWrittenByteCycles * written,
          a.issue + b.issue, a.arrival + b.arrival, a.queue + b.queue,
          kLoaderStepCycles + kTmaBoxCycles * (a.instructions + b.instructions) +
              kSignalCycles * peers,
          (kStageCycles + kSignalledStageCycles * (peers > 0)) / (std::max(plan.stages, 3) - 1)) *
      (1 + kAddedByLockstep * std::log2(plan.cluster.size()));
  const double loop = w.steps * step, store = epilogue_cycles(w, pingpong);
  double cycles = pingpong ? loop + store + (w.turns - 1) * sharply_slowest(loop, store)
                           : w.turns * (loop + store);
  if (plan.joined) {
    cycles +=
        kJoinCycles + kJoinedSumCycles * w.tile.m * w.tile.n * (plan.slices - 1) / (2 - pingpong);
  }
  if (const auto& [shared, shares] = plan.stream_k; shared > 0) {
    cycles +=
        kStreamKCycles * (1 + ceil_div(shares, shared)) - loop * (1 - double(shared) / shares);
  }
  // A last wave that is partly empty has more of the memory system for each tile.
  const double waves = w.tiles / plan.blocks_per_cluster() / plan.resident_clusters;
  if (plan.stream_k.tiles == 0 && w.turns > 1)
    cycles -= kSavedByEmptyWave * loop * (w.turns - waves);

  // Large clusters that leave the GPU half empty crowd into a few groups of SMs.
  const bool fills = 2 * w.tiles > w.device.sm_count,
             crowds = !fills && plan.blocks_per_cluster() > 2;
  const double l2_bytes = w.steps * (a.l2_bytes + b.l2_bytes), dram = w.dram();
  const double outside = sharply_slowest(kWgmmaDramCost * dram * (1 + kAddedByCrowding * crowds),
                                         kWgmmaL2Cost * w.l2(l2_bytes));
  const double busy = slowest(cycles * w.cycle, outside);

  // The card lowers its clock until it can supply the power.
  const double each_tile =
      w.steps * (kMathEnergy * products / w.rate + kSharedByteEnergy * (read + written)) +
      kL2ByteEnergy * l2_bytes;
  const double energy = each_tile * w.tiles / w.device.sm_count * w.cycle +
                        kDramEnergy * dram * w.device.dram_bytes_per_us * 1e-6;
  const double draw = energy / busy;
  const double throttled = 1 + kThrottling * draw * draw;
  const double start = kWgmmaStart + kFirstStepCost * step * w.cycle + kWgmmaFullStart * fills +
                       kClusterStart * (plan.blocks_per_cluster() > 1) + kDrawnStart * plan.drawn;
  return {start,
          cycles * w.cycle * throttled,
          0,
          kWgmmaDramCost * dram * (1 + kAddedByCrowding * crowds),
          kWgmmaL2Cost * w.l2(l2_bytes),
          true};
}

}  // namespace cutlass_ops::cost
