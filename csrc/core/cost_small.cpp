// The time of the packed, streaming and direct kernels.
#include "core/work.h"

namespace cutlass_ops::cost {

// Counts the instructions of a block: copies, the steps of each unit, and its sums.
Times staged_times(const Work& w) {
  const Tile& unit = w.kernel.tile;
  const Staging& staging = w.plan.staging;
  const bool packed = w.kernel.kind == Kind::packed, tensor = unit.k > 1;
  const double lanes = lanes_per_unit(unit), threads = packed ? kPackedThreads : kStreamingThreads;
  const double units = w.tile.matrices * std::ceil(w.rows / unit.m) * std::ceil(w.cols / unit.n);
  const double groups = packed ? 1 : std::floor(threads / lanes / units);
  const double busy_warps = std::ceil(units * groups * lanes / kWarp);
  const double unit_steps = w.steps * std::ceil(w.depth / unit.k / groups);
  const double reads = (unit.m + unit.n) * (tensor ? 0.5 : std::max(1.0, w.size / 4));
  const double sums = unit.m * unit.n / lanes * (1 + kAddedByPackedC * (packed && w.has_c));
  const double each_unit = kUnitCycles + kAccessCycles * (unit_steps * reads + sums);
  const double math = busy_warps * unit_steps * unit.m * unit.n * unit.k * (kWarp / lanes) /
                      (tensor ? w.device.f16_mma_rate : w.rate);

  double vectors = 0, runs = 0;
  for (const SmemLayout* image : {&staging.a, &staging.b, &staging.d}) {
    vectors += w.steps * image->runs * image->vectors_per_run;
    runs += w.steps * image->runs;
  }
  const double copies = kCopyCycles * (vectors + kVectorsToStartRun * runs) / kWarp;
  const double warps = threads / kWarp, setup = warps * kSetupCycles;
  // A streaming block works out its addresses once, which lengthens its setup and shortens copies.
  const double shared =
      packed ? setup + copies
             : 2 * setup + copies / 2 + kFinishCycles * w.rows * w.cols / kWarp * (1 + w.has_c);

  const int bytes = packed ? staging.bytes() + 1024 : kStagedBytes;
  const double resident = std::clamp(w.device.shared_bytes / bytes, 1, w.kernel.blocks_per_sm);
  return w.times_of({math, shared + busy_warps * each_unit,
                     shared / warps + std::ceil(units * lanes / threads) * each_unit,
                     2 + w.steps / (packed ? 1 : kStreamingStages - 1), vectors * kVectorBytes,
                     resident,
                     packed ? std::max(1.0, w.turns / resident) : std::ceil(w.turns / resident)});
}

// A warp's load or store takes a cycle for each cache line that it touches.
Times direct_times(const Work& w) {
  constexpr double kResidentWarps = 48;
  const double lanes = w.tile.k, across = std::min<double>(kWarp / lanes, w.problem.n),
               down = kWarp / lanes / across;
  const auto lines = [&](double count, int64_t stride) {
    return 1 + (count - 1) * std::min(1.0, stride * w.size / kCacheLineBytes);
  };
  const Matrix &a = w.plan.a.matrix, &b = w.plan.b.matrix;
  const double touched = lines(down, a.row_stride) * lines(lanes, a.col_stride) +
                         lines(across, b.col_stride) * lines(lanes, b.row_stride);
  const double loads = std::ceil(w.plan.slice_k / lanes);
  const double warps = w.tiles * lanes / kWarp / w.device.sm_count;
  const double busy = warps * (kDirectSetupCycles + lines(across, w.out.col_stride) +
                               loads * std::max(touched, kWarp / w.rate));
  const double waiting = std::max(1.0, warps / kResidentWarps) *
                         (std::ceil(loads / kDirectLoadsInFlight) * 2 * kLatencyCycles +
                          std::log2(lanes) * kShuffleCycles);
  return {kDirectFullStart * std::min(1.0, warps / 2), busy * w.cycle, waiting * w.cycle, w.dram()};
}

}  // namespace cutlass_ops::cost
