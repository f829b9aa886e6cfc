// The time of the packed, streaming and direct kernels.
#include "core/work.h"

namespace cutlass_ops::cost {

// Of the math units. It is not fitted, since only GPUs with slow float64 are bound by it.
constexpr double kEfficiency = 0.5;

// Counts the instructions of a block: copies, the steps of each unit, and its sums.
Times staged_times(const Work& w) {
  const Tile& unit = w.kernel.tile;
  const bool packed = w.kernel.kind == Kind::packed, tensor = unit.k > 1;
  const StagedCosts& costs =
      packed ? (tensor ? kPackedMma : kPackedSimt) : (tensor ? kStreamingMma : kStreamingSimt);
  const double lanes = lanes_per_unit(unit), threads = packed ? kPackedThreads : kStreamingThreads;
  const double units = w.tile.matrices * std::ceil(w.rows / unit.m) * std::ceil(w.cols / unit.n);
  const double groups = packed ? 1 : std::floor(threads / lanes / units);
  const double warps = std::ceil(units * groups * lanes / 32),
               passes = std::ceil(units * lanes / threads);
  const double unit_steps = std::ceil(w.depth / unit.k / groups);
  const double reads = tensor
                           ? (unit.m + unit.n) / 4.0
                           : 8 + costs.by_size * (w.size - 4) * (w.size - 4) / (w.size > 4 ? 4 : 1);
  const double math = unit.m * unit.n * unit.k * (32 / lanes) /
                      (tensor ? w.device.f16_mma_rate : peak_rate(w.kernel, w.device)) /
                      kEfficiency;
  const double sums = unit.m * unit.n / lanes * (w.has_c ? costs.with_c : 1);
  const auto vectors = [](const Image& image) {
    return double(image.runs) * image.vectors_per_run;
  };
  const double copies = vectors(w.plan.staging.a) + vectors(w.plan.staging.b) +
                        costs.store_copy * vectors(w.plan.staging.d);

  const double work = w.steps * unit_steps * std::max(reads * costs.read, math) + sums * costs.sum;
  const double finish =
      w.tile.matrices * w.rows * w.cols * (costs.finish + costs.finish_c * w.has_c);
  const double busy = w.turns * (costs.setup + finish +
                                 w.steps * (costs.step + copies * costs.copy) + warps * work);
  const int resident = packed
                           ? std::clamp(w.device.shared_bytes / (w.plan.staging.bytes() + 1024), 1,
                                        w.kernel.blocks_per_sm)
                           : std::min(w.kernel.blocks_per_sm, w.device.shared_bytes / kStagedBytes);
  const double waiting =
      (packed ? std::max(1.0, w.turns / resident) : std::ceil(w.turns / resident)) *
      (costs.block + finish * costs.finish_alone +
       w.steps * (costs.step_latency + copies * costs.copy_alone) + passes * work * costs.alone +
       (packed ? 0 : w.rows * w.cols * groups * costs.meet));
  const auto gapped = [&](const Image& image) {
    return image.bytes * (1 + costs.run_gap / image.vectors_per_run * !image.lines_join);
  };
  const double spread = (gapped(w.plan.staging.a) + gapped(w.plan.staging.b)) /
                        (w.plan.staging.a.bytes + w.plan.staging.b.bytes);
  return {costs.start + costs.full_start * w.crowding(costs.full * resident), busy * w.cycle,
          waiting * w.cycle, costs.dram * w.dram() * spread * (1 + costs.few_blocks / resident),
          w.l2(w.steps * copies * kVectorBytes)};
}

// A warp's load takes a cycle for each cache line that it touches.
Times direct_times(const Work& w) {
  const double lanes = w.tile.k, across = std::min<double>(32 / lanes, w.problem.n),
               down = 32 / lanes / across;
  const auto lines = [&](double count, int64_t stride) {
    return 1 + (count - 1) * std::min(1.0, stride * w.size / 128);
  };
  const Matrix &a = w.plan.a.matrix, &b = w.plan.b.matrix;
  const double touched = lines(down, a.row_stride) * lines(lanes, a.col_stride) +
                         lines(across, b.col_stride) * lines(lanes, b.row_stride);
  const double loads = std::ceil(w.plan.slice_k / lanes), rounds = std::ceil(loads / 8);
  const double warps = w.tiles * lanes / 32 / w.device.sm_count;
  const double scatter = kDirectLine * lines(across, w.out.col_stride);
  const double busy = warps * (kDirectWarp + scatter + rounds * kDirectRound +
                               loads * std::max(touched * kDirectLine,
                                                32 / peak_rate(w.kernel, w.device) / kEfficiency));
  const double waiting =
      std::max(1.0, warps / 48) *
      (kDirectLatency +
       rounds * (kDirectRoundLatency + kDirectMiss * std::min(1.0, w.dram() / kDirectCached)) +
       std::min(loads, 8.0) * touched * kDirectLineLatency + std::log2(lanes) * kDirectShuffle);
  return {kDirectStart + kDirectFullStart * std::min(1.0, warps / kDirectFullWarps), busy * w.cycle,
          waiting * w.cycle, kDirectDram * w.dram()};
}

}  // namespace cutlass_ops::cost
