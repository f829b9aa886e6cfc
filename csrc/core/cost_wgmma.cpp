// The time of the TMA and wgmma kernels.
#include <numeric>

#include "core/work.h"

namespace cutlass_ops::cost {

namespace {

// A warp stages patches of 16 rows of 128 bytes, and each way in or out has its price.
double store_cycles(const Work& w) {
  const double bytes = size_of(w.out.dtype);
  const bool pingpong = w.kernel.kind == Kind::pingpong,
             aligned = lines_aligned(w.out, kVectorBytes);
  const bool by_tma = w.out.col_stride == 1 && aligned &&
                      int64_t(w.problem.n * bytes) % kVectorBytes == 0 && w.tile.n * bytes >= 128;
  const bool plain = by_tma && (!w.has_c || (w.kernel.fuses && w.problem.c.row_stride == 0));
  const double strip = pingpong ? 64 : 128, scale = pingpong ? 1 : kCooperativePatch;
  const double all = w.tile.m / strip * std::ceil(w.tile.n * bytes / 128);
  const double inside = std::ceil(w.rows / strip) * std::max(kNarrowPatch, w.cols * bytes / 128);
  if (plain)
    return kWgmmaTile + scale * (all * kPatchPlain +
                                 inside * (lines_aligned(w.out, 128) ? kPatchTma : kPatchOffLine));

  double patch = by_tma ? kPatchTma : kPatchElements;
  if (!by_tma && w.out.col_stride == 1) patch = aligned ? kPatchAlignedRows : kPatchRows;
  if (w.out.row_stride == 1 && aligned) patch = kPatchColumns;
  if (w.has_c) {
    const bool by_rows = w.problem.c.col_stride == 1 && w.problem.c.dtype == w.out.dtype;
    patch += !by_rows                                   ? kFetchElements
             : lines_aligned(w.problem.c, kVectorBytes) ? kFetchAsync
                                                        : kFetchRows;
  }
  if (pingpong && w.tile.m * w.tile.n > 128 * 128) patch *= kFewRegisters;
  if (w.has_c && w.tile.n == 256) patch *= kShortRing;
  return kWgmmaTile + scale * (all * kPatchRolled + inside * patch);
}

// What one operand asks of the memory system in each step of a tile.
struct Loads {
  double bytes;     // that this block asks for
  double requests;  // as bytes, that L2 serves for it
  double issue, queue;
};

// `sharers` blocks of a cluster multicast it, `readers` clusters read it, and `run` of those
// follow each other.
Loads loads_of(const Work& w, const Source& source, double bytes, int extent, double inside,
               bool along_k, int sharers, double readers, double run) {
  const bool aligned = lines_aligned(source.matrix, 128);
  // The SMs of one group merge their requests for a line, unless those are multicast.
  const double neighbours = std::clamp(kMergedRun / w.plan.cluster.size(), 1.0, run);
  const double share = sharers > 1
                           ? std::pow(sharers, -kMulticastGain)
                           : 1 / (1 + (aligned ? kMerged : kMergedOffLine) * (neighbours - 1));
  const double plain = inside * w.depth * w.size;
  const double requests = plain * std::pow(bytes / plain, kStraddle) * share;
  // TMA moves a line of up to 128 bytes at a time, also outside the matrix.
  const double lines = along_k ? extent * std::ceil(w.tile.k * w.size / 128)
                               : w.tile.k * extent * w.size / std::gcd(int(extent * w.size), 128);
  const double line_cycles = aligned                            ? kTmaLine
                             : lines_aligned(source.matrix, 32) ? kTmaOffLine
                                                                : kTmaOffSector;
  // Clusters that read the same few cache lines at once queue for them.
  const double spread = std::min(plain / 128, kL2Slices);
  const double queue = (aligned ? kQueue : kQueueOffLine) * bytes / std::max(1.0, spread) *
                       std::min<double>(readers, w.plan.resident_clusters);
  return {bytes / sharers, requests, line_cycles * lines / sharers, queue};
}

}  // namespace

Times wgmma_times(const Work& w) {
  const auto [cluster_m, cluster_n] = w.plan.cluster;
  const double cluster = w.plan.cluster.size();
  const bool a_along_k = w.kernel.layout_a == Layout::row,
             along_m = w.plan.raster == Raster::along_m;
  const bool pingpong = w.kernel.kind == Kind::pingpong;
  const Loads a =
      loads_of(w, w.plan.a, w.a_bytes, w.tile.m, w.rows, a_along_k, cluster_n,
               ceil_div(w.problem.n, w.tile.n * cluster_n), along_m ? w.plan.swizzle : 1);
  const Loads b = loads_of(
      w, w.plan.b, w.b_bytes, w.tile.n, w.cols, w.kernel.layout_b == Layout::col, cluster_m,
      ceil_div(w.problem.m, w.tile.m * cluster_m), along_m ? 1 : w.plan.swizzle);
  const double fetched = a.requests + b.requests;
  const bool from_registers = w.size == 4 && !a_along_k;
  const double math = w.step_math * (from_registers ? kRegisterFed : 1);
  const double step =
      slowest(math, (a.bytes + b.bytes) / kSmBytesPerCycle, a.issue + b.issue, a.queue + b.queue,
              kStepLatency * (1 + kLockstep * std::log2(cluster)) / (w.kernel.stages - 1));
  const double loop = w.steps * step, store = store_cycles(w);
  double cycles = pingpong ? loop + store + (w.turns - 1) * slowest(loop, store * kHiddenStore)
                           : w.turns * (loop + store);

  double dram = kWgmmaDram * w.dram() * w.unfairness(kWgmmaUnfairness);
  // Large clusters that leave the GPU part empty crowd into a few groups of SMs.
  if (cluster > 2) dram *= 1 + kCrowdedGroups * (1 - w.crowding(1));
  if (!pingpong) dram += kExposedMath * w.turns * step * std::min(w.steps, 2.0) * w.cycle;
  // Over a long K, clusters drift apart, and then each reads from DRAM what they could share.
  const double sharers = w.tiles / cluster / w.problem.batch / w.plan.slices;
  dram *= 1 + kDrift * (1 - 1 / sharers) * std::min(1.0, w.steps / kDriftSteps);
  if (const auto& [shared, takers] = w.plan.stream_k; shared > 0) {
    const double sums = w.tile.m * w.tile.n * sizeof(float);
    cycles += kStreamKStart + kStreamKByte * sums * ceil_div(takers, shared) -
              loop * (1 - double(shared) / takers);
    // Clusters that are not in step cannot share what they read.
    if (takers % shared != 0) {
      dram += kOutOfStep * shared * cluster * w.steps * (a.bytes + b.bytes) /
              w.device.dram_bytes_per_us;
    }
  }
  cycles += kFirstStep * step;

  // The card throttles on power, which the math, the traffic and the mere passing of time all use.
  const double staged = (w.tile.m + w.tile.n) * w.tile.k * w.size;
  const double energy = kMathEnergy * w.step_math * w.kernel.efficiency + kL2Energy * fetched +
                        kSharedEnergy * staged + kRequestEnergy * (a.bytes + b.bytes);
  const double power =
      (w.tiles * w.steps * energy / w.device.sm_count + kIdleEnergy * cycles) * w.cycle +
      kDramEnergy * dram;
  const double start = kWgmmaStart +
                       (cluster > 2 ? kLargeClusterStart : (cluster - 1) * kClusterStart) +
                       kFullStart * std::clamp((w.crowding(1) - 0.5) / kFullShare, 0.0, 1.0);
  return {start, kWgmmaScale * cycles * w.cycle,     0,
          dram,  kWgmmaL2 * w.l2(w.steps * fetched), power};
}

}  // namespace cutlass_ops::cost
