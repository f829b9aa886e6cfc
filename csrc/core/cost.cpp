#include "core/cost.h"

#include <algorithm>
#include <cmath>

#include "core/cost_constants.h"

namespace cutlass_ops {
namespace {

using namespace cost;

// A maximum that is a little higher when limits are close, since they never overlap perfectly.
template <class... Times>
double slowest(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

// Multiply-adds per SM and cycle.
double peak_rate(const Kernel& kernel, const Device& device) {
  if (kernel.kind == Kind::dmma) return device.f64_mma_rate;
  const bool tensor = kernel.uses_tma() || kernel.kind == Kind::mma;
  if (kernel.dtype == DType::f64) {
    if (!tensor) return device.f64_rate;
    if (device.f64_mma_rate == 0) return device.f64_rate / 2;
    return kernel.arch < device.arch ? std::min(64.0, device.f64_mma_rate) : device.f64_mma_rate;
  }
  if (!tensor) return device.f32_rate;
  // Volta's instruction is emulated from Ampere on, and only wgmma reaches Hopper's peak.
  double share = kernel.arch < 80 && device.arch > kernel.arch ? 0.6 : 1;
  if (kernel.arch == 70 && device.arch >= 80) share = 0.03;
  if (device.arch == 90 && !kernel.uses_tma()) share *= 0.6;
  const int passes = kernel.precision == Precision::tf32x3 ? 6 : size_of(kernel.dtype) / 2;
  return device.f16_mma_rate * share / passes;
}

double bytes_of(const Matrix& matrix, double batch, double rows, double cols) {
  return (matrix.batch_stride ? batch : 1) * (matrix.row_stride ? rows : 1) *
         (matrix.col_stride ? cols : 1) * size_of(matrix.dtype);
}

bool lines_aligned(const Matrix& matrix, int bytes) {
  const int size = size_of(matrix.dtype);
  return matrix.alignment == kVectorBytes && matrix.batch_stride * size % bytes == 0 &&
         std::max(matrix.row_stride, matrix.col_stride) * size % bytes == 0;
}

// The time of one product kernel. Members named for bytes or cycles are per tile.
class Product {
 public:
  Product(const Plan& plan, const Problem& problem, const Device& device)
      : plan(plan), problem(problem), device(device) {}

  double microseconds() const {
    switch (kernel.kind) {
      case Kind::direct:
        return direct();
      case Kind::packed:
      case Kind::streaming:
        return staged();
      default:
        return kernel.uses_tma() ? wgmma() : tiled();
    }
  }

 private:
  const Plan& plan;
  const Problem& problem;
  const Device& device;
  const Kernel& kernel = *plan.kernel;
  const Tile& tile = plan.tile;
  const Matrix& out = plan.slices > 1 ? plan.partials.matrix : problem.d;
  const bool has_c = problem.has_c && plan.slices == 1;
  const double size = size_of(problem.dtype()), cycle = 1 / device.cycles_per_us;
  const double tiles = double(tile_count(plan, problem)) * plan.slices;
  const double turns = std::ceil(tiles / device.sm_count);  // of the busiest SM
  const double rows = std::min<double>(tile.m, problem.m),
               cols = std::min<double>(tile.n, problem.n);
  const double steps = ceil_div(plan.slice_k, tile.k), depth = std::min<double>(tile.k, problem.k);
  const double step_math =
      double(tile.m) * tile.n * tile.k / peak_rate(kernel, device) / kernel.efficiency;

  // What each wave reads comes from DRAM again, unless L2 can keep it.
  double dram() const {
    const double batch = problem.batch, m = problem.m, n = problem.n, k = problem.k;
    const double a = bytes_of(plan.a.matrix, batch, m, k), b = bytes_of(plan.b.matrix, batch, k, n);
    const bool along_m = plan.raster == Raster::along_m;
    const double band =
        double(plan.swizzle) * (along_m ? tile.n * kernel.cluster_n : tile.m * kernel.cluster_m);
    const double wave = device.sm_count * kernel.blocks_per_sm * rows * cols / band;
    const auto reread = [&](double bytes, double in_use, double passes) {
      return bytes * std::max(0.0, passes - 1) *
             std::max(0.0, 1 - kL2Share * device.l2_bytes / in_use);
    };
    const double length = along_m ? m : n, breadth = along_m ? n : m, line = plan.slice_k * size;
    const double again =
        reread(along_m ? a : b, (length + band) * line, breadth / band) +
        reread(along_m ? b : a, (std::min(band, breadth) + wave) * line, length / wave);
    const double written = batch * plan.slices * m * n * size_of(out.dtype);
    const double c = has_c ? bytes_of(problem.c, batch, m, n) : 0;
    return (a + b + c + kRereadCost * again + kWriteCost * written) / device.dram_bytes_per_us;
  }

  double l2(double bytes_per_tile) const {
    return tiles * bytes_per_tile / (kL2BytesPerCycle * device.sm_count) * cycle;
  }

  // Lines that straddle cache lines, or are very short, take more requests.
  double load_bytes(const Source& source, Layout layout, double rows, double cols) const {
    const double length = (layout == Layout::row ? cols : rows) * size;
    const double straddle = lines_aligned(source.matrix, 128)  ? 1
                            : lines_aligned(source.matrix, 32) ? kOffLineCost
                                                               : kOffSectorCost;
    return (layout == Layout::row ? rows : cols) * std::max(length * straddle, kShortLineBytes);
  }

  // Memory serves slices that share nothing unevenly, and the slowest sets the time.
  double unfairness(double cost) const {
    const double own = problem.batch * plan.slices / tiles;
    return plan.slices > 1 ? 1 + cost * own * own * crowding(1) : 1;
  }

  // While SMs have room, the next kernel can set itself up beside this one.
  double crowding(double full) const { return std::min(1.0, tiles / (device.sm_count * full)); }

  // A warp stages patches of 16 rows of 128 bytes, and each way in or out has its price.
  double wgmma_store() const {
    const double bytes = size_of(out.dtype);
    const bool pingpong = kernel.kind == Kind::pingpong, aligned = lines_aligned(out, kVectorBytes);
    const bool by_tma = out.col_stride == 1 && aligned &&
                        int64_t(problem.n * bytes) % kVectorBytes == 0 && tile.n * bytes >= 128;
    const bool plain = by_tma && (!has_c || (kernel.fuses && problem.c.row_stride == 0));
    const double strip = pingpong ? 64 : 128, scale = pingpong ? 1 : kCooperativePatch;
    const double all = tile.m / strip * std::ceil(tile.n * bytes / 128);
    const double inside = std::ceil(rows / strip) * std::max(kNarrowPatch, cols * bytes / 128);
    if (plain)
      return kWgmmaTile + scale * (all * kPatchPlain +
                                   inside * (lines_aligned(out, 128) ? kPatchTma : kPatchOffLine));

    double patch = by_tma ? kPatchTma : kPatchElements;
    if (!by_tma && out.col_stride == 1) patch = aligned ? kPatchAlignedRows : kPatchRows;
    if (out.row_stride == 1 && aligned) patch = kPatchColumns;
    if (has_c) {
      const bool by_rows = problem.c.col_stride == 1 && problem.c.dtype == out.dtype;
      patch += !by_rows                                 ? kFetchElements
               : lines_aligned(problem.c, kVectorBytes) ? kFetchAsync
                                                        : kFetchRows;
    }
    if (pingpong && tile.m * tile.n > 128 * 128) patch *= kFewRegisters;
    if (has_c && tile.n == 256) patch *= kShortRing;
    return kWgmmaTile + scale * (all * kPatchRolled + inside * patch);
  }

  double wgmma() const {
    const double a = load_bytes(plan.a, kernel.layout_a, rows, depth);
    const double b = load_bytes(plan.b, kernel.layout_b, depth, cols);
    const bool clustered = kernel.cluster_size() > 1;
    const double fetched = a / kernel.cluster_n + b / kernel.cluster_m;
    // Requests that are not multicast merge with those of the blocks that follow in the band.
    const double merged = (clustered ? kMergedInClusters : kMergedAlone) *
                          (plan.raster == Raster::along_m ? a : b) *
                          (1 - 1 / std::min<double>(plan.swizzle, kMergedRun));
    // TMA moves a line of up to 128 bytes at a time, also outside the matrix.
    const auto lines = [&](int extent, bool along_k) {
      return (along_k ? extent : tile.k) * std::ceil((along_k ? tile.k : extent) * size / 128);
    };
    const double issue =
        kTmaLine * (lines(tile.m, kernel.layout_a == Layout::row) / kernel.cluster_n +
                    lines(tile.n, kernel.layout_b == Layout::col) / kernel.cluster_m);
    const bool from_registers = size == 4 && kernel.layout_a == Layout::col;
    const double math = step_math * (from_registers ? kRegisterFed : 1);
    const double step =
        slowest(math, fetched / kSmBytesPerCycle, issue, kStepLatency / kernel.stages);
    const double loop = steps * step, store = wgmma_store();
    double cycles = turns * (loop + store);
    if (kernel.kind == Kind::pingpong)
      cycles = loop + store + (turns - 1) * slowest(loop, store * kHiddenStore);

    const double blocks = std::min<double>(tiles, device.sm_count);
    double memory = kWgmmaDram * dram() * unfairness(kWgmmaUnfairness);
    if (kernel.kind != Kind::pingpong)
      memory += kExposedMath * turns * step * std::min(steps, 2.0) * cycle;
    // When writing is all that a kernel does, large tiles write in bursts that DRAM cannot absorb.
    if (steps == 1) memory *= 1 + kBurstyWrites * rows * cols / (128 * 128);
    if (const auto& [shared, sharers] = plan.stream_k; shared > 0) {
      const double sums = tile.m * tile.n * sizeof(float);
      cycles += kStreamKStart + kStreamKByte * sums * ceil_div(sharers, shared) -
                loop * (1 - double(shared) / sharers);
      // Sharers that are not in step cannot share what they read.
      if (sharers % shared != 0)
        memory += kOutOfStep * shared * kernel.cluster_size() * steps * fetched /
                  device.dram_bytes_per_us;
    }
    // The card throttles on power, which the math and the traffic of all SMs set.
    const double throttled = kThrottle * tiles * steps *
                             (step_math * kernel.efficiency + (fetched - merged) * kThrottleByte) /
                             device.sm_count;
    // With half the SMs free, the next kernel can set itself up meanwhile.
    const double start = kWgmmaStart + (clustered ? kClusterStart : 0) +
                         kFullStart * std::clamp(2 * blocks / device.sm_count - 1, 0.0, kFullShare);
    return start + slowest(kWgmmaScale * (cycles + kFirstStep * step) * cycle, memory,
                           l2(steps * (fetched - merged)), throttled * cycle);
  }

  // Blocks that share an SM share its math, and hide each other's latency.
  double tiled() const {
    const TiledCosts& costs = kernel.kind == Kind::mma      ? kMma
                              : kernel.kind == Kind::sliced ? kSliced
                              : kernel.kind == Kind::dmma   ? kDmma
                                                            : kSimt;
    const double fetched = steps * (load_bytes(plan.a, kernel.layout_a, rows, depth) +
                                    load_bytes(plan.b, kernel.layout_b, depth, cols));
    const double waves = std::ceil(turns / kernel.blocks_per_sm);
    const double store = (rows * cols * (out.col_stride == 1 ? 1 : costs.scatter) +
                          costs.idle_share * tile.m * tile.n) *
                         (has_c ? costs.with_c : 1) * costs.store;
    const double busy = turns * (steps * step_math + store);
    const double waiting = waves * (costs.block + steps * (costs.step + costs.alone * step_math) +
                                    costs.store_alone * store);
    const double launches = kernel.kind == Kind::simt3x ? plan.slices : 1;
    return launches *
           (costs.start + costs.full_start * crowding(costs.full * kernel.blocks_per_sm) +
            slowest(busy * cycle, waiting * cycle,
                    costs.dram * dram() * unfairness(kUnfairness / (waves * waves)) / launches,
                    costs.l2 * l2(fetched)));
  }

  // Counts the instructions of a block: copies, the steps of each unit, and its sums.
  double staged() const {
    const Tile& unit = kernel.tile;
    const bool packed = kernel.kind == Kind::packed, tensor = unit.k > 1;
    const StagedCosts& costs =
        packed ? (tensor ? kPackedMma : kPackedSimt) : (tensor ? kStreamingMma : kStreamingSimt);
    const double lanes = lanes_per_unit(unit),
                 threads = packed ? kPackedThreads : kStreamingThreads;
    const double units = tile.matrices * std::ceil(rows / unit.m) * std::ceil(cols / unit.n);
    const double groups = packed ? 1 : std::floor(threads / lanes / units);
    const double warps = std::ceil(units * groups * lanes / 32),
                 passes = std::ceil(units * lanes / threads);
    const double unit_steps = std::ceil(depth / unit.k / groups);
    const double reads = tensor ? (unit.m + unit.n) / 4.0
                                : 8 + costs.by_size * (size - 4) * (size - 4) / (size > 4 ? 4 : 1);
    const double math = unit.m * unit.n * unit.k * (32 / lanes) /
                        (tensor ? device.f16_mma_rate : peak_rate(kernel, device)) /
                        kStagedEfficiency;
    const double sums = unit.m * unit.n / lanes * (has_c ? costs.with_c : 1);
    const auto vectors = [](const Image& image) {
      return double(image.runs) * image.vectors_per_run;
    };
    const double copies = vectors(plan.staging.a) + vectors(plan.staging.b) +
                          costs.store_copy * vectors(plan.staging.d);

    const double work = steps * unit_steps * std::max(reads * costs.read, math) + sums * costs.sum;
    const double busy =
        turns * (costs.setup + steps * (costs.step + copies * costs.copy) + warps * work);
    const int resident = packed
                             ? std::clamp(device.shared_bytes / (plan.staging.bytes() + 1024), 1,
                                          kernel.blocks_per_sm)
                             : std::min(kernel.blocks_per_sm, device.shared_bytes / kStagedBytes);
    const double waiting =
        (packed ? std::max(1.0, turns / resident) : std::ceil(turns / resident)) *
        (costs.block + steps * (costs.step_latency + copies * costs.copy_alone) +
         passes * work * costs.alone + (packed ? 0 : rows * cols * groups * costs.meet));
    const auto gapped = [&](const Image& image) {
      return image.bytes * (1 + costs.run_gap / image.vectors_per_run * !image.lines_join);
    };
    const double spread = (gapped(plan.staging.a) + gapped(plan.staging.b)) /
                          (plan.staging.a.bytes + plan.staging.b.bytes);
    return costs.start + costs.full_start * crowding(costs.full * resident) +
           slowest(busy * cycle, waiting * cycle,
                   costs.dram * dram() * spread * (1 + costs.few_blocks / resident),
                   l2(steps * copies * kVectorBytes));
  }

  // A warp's load takes a cycle for each cache line that it touches.
  double direct() const {
    const double lanes = tile.k, across = std::min<double>(32 / lanes, problem.n),
                 down = 32 / lanes / across;
    const auto lines = [&](double count, int64_t stride) {
      return 1 + (count - 1) * std::min(1.0, stride * size / 128);
    };
    const Matrix &a = plan.a.matrix, &b = plan.b.matrix;
    const double touched = lines(down, a.row_stride) * lines(lanes, a.col_stride) +
                           lines(across, b.col_stride) * lines(lanes, b.row_stride);
    const double loads = std::ceil(plan.slice_k / lanes), rounds = std::ceil(loads / 8);
    const double warps = tiles * lanes / 32 / device.sm_count;
    const double scatter = kDirectLine * lines(across, out.col_stride);
    const double busy =
        warps * (kDirectWarp + scatter + rounds * kDirectRound +
                 loads * std::max(touched * kDirectLine, 32 / peak_rate(kernel, device)));
    const double waiting =
        std::max(1.0, warps / 48) *
        (kDirectLatency +
         rounds * (kDirectRoundLatency + kDirectMiss * std::min(1.0, dram() / kDirectCached)) +
         std::min(loads, 8.0) * touched * kDirectLineLatency + std::log2(lanes) * kDirectShuffle);
    return kDirectStart + kDirectFullStart * std::min(1.0, warps / kDirectFullWarps) +
           slowest(busy * cycle, waiting * cycle, kDirectDram * dram());
  }
};

double repack_microseconds(const Source& source, const Matrix& original, const Device& device) {
  const bool transposes = (original.col_stride == 1) != (source.matrix.col_stride == 1);
  const double cached = std::min<double>(source.bytes, kL2Share * device.l2_bytes);
  return ((transposes ? kTransposePasses : kRepackPasses) * source.bytes - kCachedPasses * cached) /
         device.dram_bytes_per_us;
}

// Whether a view that is aligned as it lies would be copied just to change its order.
bool is_needless_copy(const Source& source, const Matrix& original) {
  return source.repacked() && !original.scattered && lines_aligned(original, kVectorBytes) &&
         (source.matrix.col_stride == 1 ? original.row_stride : original.col_stride) == 1;
}

}  // namespace

double estimate_microseconds(const Plan& plan, const Problem& problem, const Device& device) {
  double time = Product(plan, problem, device).microseconds();
  if (plan.a.repacked() || plan.b.repacked()) {
    time += kRepackStart + repack_microseconds(plan.a, problem.a, device) +
            repack_microseconds(plan.b, problem.b, device);
  }
  if (plan.slices > 1) {
    const double sums = plan.partials.bytes / plan.slices;
    const double result =
        sums * (problem.d.col_stride == 1 ? kReduceWrite : kReduceScatter) * (1 + problem.has_c);
    time += kReduceStart + kReduceLevel * std::log2(plan.slices) +
            (kReduceRead * plan.partials.bytes + result) / device.dram_bytes_per_us;
  }
  // Such a copy can be a little faster, but is not worth the memory. TF32 wgmma has no other way.
  const bool takes_any_order = !plan.kernel->uses_tma() || plan.kernel->dtype != DType::f32;
  const bool needless = is_needless_copy(plan.a, problem.a) || is_needless_copy(plan.b, problem.b);
  return takes_any_order && needless ? 4 * time : time;
}

double pointwise_microseconds(const Problem& problem, const Device& device) {
  return kPointwiseStart +
         2 * bytes_of(problem.d, problem.batch, problem.m, problem.n) / device.dram_bytes_per_us;
}

double floor_microseconds(const Problem& problem, const Device& device) {
  const double batch = problem.batch, m = problem.m, n = problem.n, k = problem.k;
  const double moved = bytes_of(problem.a, batch, m, k) + bytes_of(problem.b, batch, k, n) +
                       bytes_of(problem.d, batch, m, n) +
                       (problem.has_c ? bytes_of(problem.c, batch, m, n) : 0);
  double rate = device.f16_mma_rate;
  if (problem.dtype() == DType::f64) rate = std::max(device.f64_rate, device.f64_mma_rate);
  if (problem.dtype() == DType::f32) {
    const bool tensor = problem.precision != Precision::ieee && device.arch >= 80;
    rate = tensor ? rate / (problem.precision == Precision::tf32 ? 2 : 6) : device.f32_rate;
  }
  return std::max(moved / device.dram_bytes_per_us,
                  batch * m * n * k / (rate * device.sm_count * device.cycles_per_us));
}

}  // namespace cutlass_ops
