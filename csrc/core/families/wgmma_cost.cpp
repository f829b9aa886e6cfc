#include "core/families/wgmma_cost.h"

#include <numeric>

namespace cutlass_ops::cost {
namespace {

constexpr int kWarpRows = 16;
constexpr double kWgmmaLatency = 120, kRowScaleCycles = 50, kColumnScaleCycles = 240;

// Of one wgmma.
int width_of(const Work& w) { return w.kernel.warp.n * w.tile.n / w.kernel.tile.n; }

// A warp stages subtiles of 16 rows of a cache line. TMA moves them for nothing.
double store_cycles(const Work& w, bool pingpong) {
  const Matrix& c = w.problem.c;
  const int size = size_of(w.out.dtype), line = kCacheLineBytes / size, width = width_of(w);
  const bool by_rows = w.out.col_stride == 1, aligned = strides_aligned(w.out, kVectorBytes);
  const bool by_tma = has_whole_vectors(w.out, by_rows ? w.problem.n : w.problem.m) &&
                      (by_rows || (w.out.row_stride == 1 && (!w.has_c || c.col_stride == 0)));
  const double across = ceil_div(width, line);
  double moves = by_rows || (w.out.row_stride == 1 && aligned) ? 1 : kElementSubtileCost;
  if (by_tma) {
    moves = by_rows ? kPartialSubtileCost * (width % line > 0) / across : kTransposedSubtileCost;
  }
  // A fusing epilogue keeps an aligned bias in registers, and one that transposes any that it
  // takes.
  const bool fuses = w.kernel.fuses() && w.tile.n == w.kernel.tile.n && !w.plan.joined;
  const bool is_bias = c.row_stride == 0 && c.col_stride == 1 && c.alignment == kVectorBytes;
  if (w.has_c && !(by_tma && (!by_rows || (fuses && is_bias)))) {
    const bool by_vectors = c.col_stride == 1 && strides_aligned(c, kVectorBytes);
    moves += c.dtype != w.out.dtype || c.col_stride > 1 ? kElementSubtileCost * kElementFetchCost
                                                        : kVectorFetchCost * (2 - by_vectors);
  }
  const bool is_deferred = !pingpong && width == 256 && moves == 0 && size == 2 && w.size <= 2;
  const double idle = 1 - round_up(int64_t(w.rows), kWarpRows) / double(w.tile.m);
  const double stagings = ((is_deferred ? kDeferredCost : 1) + w.plan.mirrors_tiles) *
                          (1 - kSavedByIdleWarps * idle * (pingpong ? kPingpongIdleGain : 1));
  moves += kTransposedSubtileCost * w.plan.mirrors_tiles;
  // The sums of the largest tiles take most of a thread's registers.
  if (w.kernel.tile.m * w.kernel.tile.n > 128 * (pingpong ? 128 : 256)) moves *= kFewRegistersCost;
  const double all = w.tile.m / w.kernel.warp.m * (w.tile.n / width) * across;
  const double inside = all * std::max(0.25, w.rows * w.cols / (w.tile.m * w.tile.n));
  // A short main loop gives c little time to reach L2.
  const bool awaits_c = !pingpong && w.has_c && c.row_stride != 0 && c.col_stride != 0;
  return kTileCycles + awaits_c * kColdFetchCycles * inside / w.steps +
         (all * kSubtileCycles * stagings + inside * moves * kVectorSubtileCycles) *
             (pingpong ? 1 : kCooperativeStoreCost);
}

// What it takes to add the sums of other blocks, once for a whole product.
double gathering_cycles(const Work& w, bool pingpong) {
  if (const auto& [tiles, shares] = w.plan.stream_k; tiles > 0) {
    return kStreamKCycles + kShareCycles * ceil_div(shares, tiles);
  }
  if (!w.plan.joined) return 0;
  const double sums = w.tile.m * w.tile.n * (pingpong ? 1 : kTwoWayCost);
  return kJoinCycles + kJoinedSumCycles * sums * (w.plan.slices > 2 ? kFourSlicesCost : 1);
}

// What a step of FP8 waits while its products are scaled and added to the sums. Another warp group
// hides some of that. These prices were read off an H100's times, and are not part of the fit.
double adding_cycles(const Work& w, bool pingpong) {
  if (w.kernel.dtype != DType::e4m3) return 0;
  const int part = std::min(w.tile.n, kScaleBlock);
  const double own = kWgmmaLatency + part / 2, adding = pingpong ? own : own - 2 * part;
  const bool by_columns = w.tile.n <= kScaleBlock &&
                          (!fills_blocks(w.tile.n) || w.problem.b_scaling.outer == Scaling::one);
  const double scaling = !by_columns ? kRowScaleCycles : kColumnScaleCycles / (1 + pingpong);
  return std::max(0.0, adding) + scaling * (w.problem.span_of_k() == Scaling::block);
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

// What an operand asks of the memory system in each step of a tile. The last three are cycles.
struct Loads {
  double l2_bytes, boxes, issue, arrival, queue;

  Loads operator+(const Loads& other) const {
    return {l2_bytes + other.l2_bytes, boxes + other.boxes, issue + other.issue,
            arrival + other.arrival, queue + other.queue};
  }
};

// The blocks along `other` share it, and `neighbours` of their clusters are near each other.
Loads loads_of(const Work& w, const Side& own, const Side& other, double neighbours) {
  // Requests that are multicast are not merged.
  const double merged =
      strides_aligned(own.matrix, kCacheLineBytes) * kMergedByNeighbour * (neighbours - 1);
  const double sharers = other.in_cluster > 1 ? other.in_cluster : 1 + merged;
  // TMA moves one row of a box at a time, and is spared most of what lies past the matrix.
  const int size = w.size;
  const int row_bytes = own.along_k ? kCacheLineBytes : std::gcd(own.width * size, kCacheLineBytes);
  const double breadth = std::min<double>(own.tile, own.extent);
  const double length = (own.along_k ? w.tile.k : breadth) * size;
  const double boxes = std::ceil(length / row_bytes), outside = 1 - length / (boxes * row_bytes);
  const double rows = boxes * (own.along_k ? breadth : w.tile.k) * straddling(own.matrix);
  const double past_k = 1 - w.problem.k / double(round_up(w.problem.k, w.tile.k));
  const double filling = 1 + kAddedOutside * outside + kAddedPastK * past_k;
  // Clusters that all read the same few cache lines queue for them.
  const double spread = breadth * w.problem.k * size / kCacheLineBytes;
  const double readers = std::min<double>(other.clusters(), w.plan.resident_clusters);
  return {own.bytes / sharers * (own.along_k ? 1 : kColumnLoadCost), boxes,
          kTmaRowCycles * rows / other.in_cluster * filling,
          kArrivingRowCycles * rows * (row_bytes < kCacheLineBytes ? kShortRowCost : 1),
          kQueueCycles * own.bytes * readers / std::max(1.0, spread)};
}

Loads loads_of(const Work& w) {
  const Plan& plan = w.plan;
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
                    width_of(w),
                    plan.cluster.n,
                    w.kernel.layout_b == Layout::col};
  const bool along_m = plan.raster == Raster::along_m;
  // Neighbouring clusters lie across a band, and those that are left over in its next rows.
  const double near = kNeighbours / plan.blocks_per_cluster();
  const double abreast = std::min<double>(plan.swizzle, near);
  const double behind = std::min(near / abreast, (along_m ? down : across).clusters());
  return loads_of(w, down, across, along_m ? abreast : behind) +
         loads_of(w, across, down, along_m ? behind : abreast);
}

// Of one step: cycles at the tensor cores' peak, and the bytes that wgmma reads and TMA writes.
struct Step {
  const Work& w;
  const double products = double(w.tile.m) * w.tile.n * w.tile.k, math = products / w.rate;
  const double read = products * w.size * (1.0 / w.kernel.warp.m + kReadOfACost / width_of(w));
  const double written = (w.tile.m + w.tile.n) * w.tile.k * w.size;

  // `missing` is the share of the loads that come from DRAM.
  double cycles(const Loads& loads, double missing, bool pingpong) const {
    const Cluster& cluster = w.plan.cluster;
    const int peers = cluster.m + cluster.n - 2;
    const bool from_registers = w.size == 4 && w.kernel.layout_a == Layout::col;
    const double multiplying = kWgmmaCost * math + adding_cycles(w, pingpong) +
                               (pingpong ? kPingpongStepCycles : kCooperativeStepCycles) +
                               kRegisterFedStepCycles * from_registers / (2 - pingpong);
    const double loading = kLoaderStepCycles + kTmaBoxCycles * loads.boxes + kSignalCycles * peers;
    const double trip = kStageCycles + kMissCycles * missing + kSignalledStageCycles * (peers > 0);
    return sharply_slowest(multiplying, kSharedByteCycles * read + kWrittenByteCycles * written,
                           loads.issue, loads.arrival, loads.queue, loading,
                           trip / (std::max(w.plan.stages, 3) - 1)) *
           (1 + kAddedByLockstep * peers);
  }

  double energy(const Loads& loads) const {
    return kMathEnergy * math + kSharedByteEnergy * read + kWrittenByteEnergy * written +
           kL2ByteEnergy * loads.l2_bytes;
  }
};

}  // namespace

Times wgmma_times(const Work& w, bool pingpong) {
  const Plan& plan = w.plan;
  const Loads loads = loads_of(w);
  const Step step{w};
  const double all_steps = w.tiles * w.steps, dram_bytes = w.dram() * w.device.dram_bytes_per_us;
  const double missing = std::min(1.0, dram_bytes / (all_steps * (w.a_bytes + w.b_bytes)));
  const double each = step.cycles(loads, missing, pingpong);
  const double loop = w.steps * each, store = store_cycles(w, pingpong);
  const double busy =
      pingpong ? sharply_slowest(loop, kOverlappedStoreCost * store) + kTurnCycles : loop + store;
  const double turn = sharply_slowest(busy, kDrawCycles * plan.drawn);
  const auto& [shared, shares] = plan.stream_k;
  const double last = shared > 0 ? loop * shared / shares : loop;

  Times times;
  // Nothing overlaps the first step and the last store.
  times.start = kWgmmaStart + kWgmmaFullStart * (2 * w.tiles > w.device.sm_count) +
                kClusterStart * (plan.blocks_per_cluster() > 1) + kDrawnStart * plan.drawn +
                (kFirstStepCost * each + gathering_cycles(w, pingpong) + store) * w.cycle;
  times.math = ((w.turns - 1) * turn + last) * w.cycle;
  // Large clusters that leave the GPU half empty crowd into a few groups of SMs.
  const bool crowds = 2 * w.tiles <= w.device.sm_count && plan.blocks_per_cluster() > 2;
  const double idle = 1 - std::min(1.0, w.tiles / w.device.sm_count);
  times.dram = kWgmmaDramCost * w.tiled_dram_cost() * dram_bytes / w.device.dram_bytes_per_us *
               (1 + kAddedByCrowding * crowds) * (1 + kAddedByIdleSms * idle);
  times.l2 = w.l2(w.steps * loads.l2_bytes, kTmaL2BytesPerCycle);
  times.power = all_steps * step.energy(loads) / w.device.sm_count * w.cycle +
                kDramMegabyteEnergy * dram_bytes / 1e6;
  return times;
}

}  // namespace cutlass_ops::cost
