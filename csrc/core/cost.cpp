#include "core/cost.h"

#include <algorithm>
#include <cmath>

namespace cutlass_ops {
namespace {

// Measured on an H100. Times are in microseconds.
constexpr double kLaunch = 1.5;
constexpr double kSustainedShare = 0.68;  // of the 16-bit tensor peak, under the power limit
constexpr double kSmBytesPerCycle = 50;   // from L2 to one SM
constexpr double kL2PerDram = 2.2;        // L2 bandwidth over DRAM's

double peak_rate(const Kernel& kernel, const Device& device) {
  const bool tensor = kernel.uses_tma() || kernel.kind == Kind::mma;
  if (kernel.dtype == DType::f64) {
    if (!tensor) return device.f64_rate;
    if (device.f64_mma_rate == 0) return device.f64_rate / 2;
    return kernel.arch < device.arch ? std::min(64.0, device.f64_mma_rate) : device.f64_mma_rate;
  }
  if (!tensor) return device.f32_rate;
  const double older = kernel.arch >= device.arch              ? 1
                       : kernel.arch == 70 && device.arch > 75 ? 0.02
                       : kernel.arch < 80                      ? 0.3
                       : device.arch == 90                     ? 0.5
                                                               : 1;
  const double passes = kernel.precision == Precision::tf32x3 ? 6
                        : kernel.precision == Precision::tf32 ? 2
                                                              : 1;
  return device.f16_mma_rate * older / passes;
}

double product(const Plan& plan, const Problem& problem, const Device& device) {
  const Kernel& kernel = *plan.kernel;
  const double size = size_of(problem.dtype());
  const double tiles = double(tile_count(plan, problem)) * plan.slices;
  const double depth = round_up(plan.slice_k, plan.tile.k);
  if (kernel.kind == Kind::direct) {
    return std::max(depth / plan.tile.k / 8 * 0.4,
                    tiles * (depth + 8) / 8 / device.sm_count / device.cycles_per_us);
  }
  const double out =
      plan.slices > 1 ? std::max(4.0, size) : size_of(problem.d.dtype) * (1 + problem.has_c);
  const double math =
      plan.tile.m * plan.tile.n * depth / (peak_rate(kernel, device) * kernel.efficiency);
  const double loaded = (double(std::min<int64_t>(plan.tile.m, problem.m)) / kernel.cluster_n +
                         double(std::min<int64_t>(plan.tile.n, problem.n)) / kernel.cluster_m) *
                        depth * size;
  const double store =
      plan.tile.m * plan.tile.n * out / 24 * (plan.swap && plan.slices == 1 ? 3 : 1);
  const double loop = std::max(math, loaded / kSmBytesPerCycle);
  const double waves = std::ceil(tiles / device.sm_count);
  double cycles = kernel.kind == Kind::pingpong ? waves * std::max(loop, store) + store
                                                : waves * (loop + store);
  if (kernel.kind == Kind::simt3x && plan.slices > 1) cycles *= plan.slices;
  const double dram = (double(problem.batch) * ((problem.m + problem.n) * problem.k * size +
                                                out * problem.m * problem.n * plan.slices)) /
                      device.dram_bytes_per_us;
  return 1 +
         std::max({cycles / device.cycles_per_us, dram,
                   tiles * loaded / (device.dram_bytes_per_us * kL2PerDram),
                   tiles * math / device.sm_count / device.cycles_per_us /
                       (kernel.uses_tma() ? kSustainedShare : 1)}) +
         0.1 * cycles / device.cycles_per_us;
}

}  // namespace

double estimate_microseconds(const Plan& plan, const Problem& problem, const Device& device) {
  double time = kLaunch + product(plan, problem, device);
  if (const double bytes = plan.a.bytes + plan.b.bytes)
    time += kLaunch + 2.4 * bytes / device.dram_bytes_per_us;
  if (plan.slices > 1) time += kLaunch + plan.partials.bytes / device.dram_bytes_per_us;
  return time;
}

double floor_microseconds(const Problem& problem, const Device& device) {
  const auto bytes = [&](const Matrix& matrix, double rows, double cols) {
    return (matrix.batch_stride ? problem.batch : 1) * (matrix.row_stride ? rows : 1) *
           (matrix.col_stride ? cols : 1) * size_of(matrix.dtype);
  };
  const double m = problem.m, n = problem.n, k = problem.k;
  const double moved = bytes(problem.a, m, k) + bytes(problem.b, k, n) + bytes(problem.d, m, n) +
                       (problem.has_c ? bytes(problem.c, m, n) : 0);
  double rate = device.f16_mma_rate;
  if (problem.dtype() == DType::f64) rate = std::max(device.f64_rate, device.f64_mma_rate);
  if (problem.dtype() == DType::f32) {
    const bool tensor = problem.precision != Precision::ieee && device.arch >= 80;
    rate = tensor ? rate / (problem.precision == Precision::tf32 ? 2 : 6) : device.f32_rate;
  }
  return std::max(moved / device.dram_bytes_per_us,
                  problem.batch * m * n * k / (rate * device.sm_count * device.cycles_per_us));
}

}  // namespace cutlass_ops
