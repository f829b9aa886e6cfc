#include "core/cost.h"

#include "core/families/family.h"

namespace cutlass_ops {
namespace {

using namespace cost;

// How often pointwise kernels read and write as much as the result, to join segments: as float32
// sums along K, and side by side along N.
constexpr int kPassesToAdd = 3, kPassesToConcatenate = 1;

double repack_microseconds(const Source& source, const Device& device) {
  const double cached = std::min<double>(source.bytes, device.operand_cache_bytes());
  return (2 * source.bytes * (1 + kAddedByTransposing * source.transposes) -
          kSavedByCachedCopy * cached) /
         device.dram_bytes_per_us;
}

// A block adds up its slices one after another.
double mirror_microseconds(const Plan& plan, const Problem& problem, const Device& device) {
  const double result = bytes_of(problem.d, problem.batch, problem.m, problem.n);
  const bool adds = plan.triangular && plan.partials.in_workspace();
  const double moved = adds ? plan.partials.bytes / 2 + result * (1 + problem.has_c) : result;
  const double trips = adds ? plan.stored_slices() : 1;
  // It moves runs of 8 elements as vectors, or else one element at a time.
  const bool in_vectors = strides_aligned(problem.d, 8 * size_of(problem.d.dtype));
  const double elements = result / size_of(problem.d.dtype);
  const double cost = problem.d.col_stride != 1 ? moved * kReduceScatterCost
                      : in_vectors              ? moved
                                                : moved + elements * kUnalignedMirrorBytes;
  return kReduceStart + trips * kLatencyCycles / device.cycles_per_us +
         cost / device.dram_bytes_per_us;
}

double pass_microseconds(const Plan& plan, const Problem& problem, const Device& device) {
  double time = plan.kernel->family->times({plan, problem, device}).total();
  if (plan.a.in_workspace() || plan.b.in_workspace()) {
    time +=
        kRepackStart + repack_microseconds(plan.a, device) + repack_microseconds(plan.b, device);
  }
  if (plan.mirrored) time += mirror_microseconds(plan, problem, device);
  if (plan.partials.in_workspace() && !plan.triangular) {
    const double sums = plan.partials.bytes / plan.slices;
    const bool scatters = problem.d.col_stride != 1 && plan.partials.matrix.col_stride == 1;
    const double result = sums * (scatters ? kReduceScatterCost : 1) * (1 + problem.has_c);
    time += kReduceStart + kReduceLevel * std::log2(plan.slices) +
            (plan.partials.bytes + result) / device.dram_bytes_per_us;
  }
  return plan.swap ? (1 + kAddedBySwapping) * time : time;
}

}  // namespace

double estimate_microseconds(const Plan& plan, const Problem& problem, const Device& device) {
  if (plan.passes == 1) return pass_microseconds(plan, problem, device);
  return plan.passes * pass_microseconds(plan, accumulating(problem, plan.padded_k), device);
}

Usage usage_of(const Plan& plan, const Problem& seen, const Device& device) {
  const Problem problem = plan.likely(seen, plan.tile, plan.cluster);
  const Work work{plan, problem, device};
  const Times times = plan.kernel->family->times(work);
  const std::pair<double, const char*> limits[] = {
      {times.start, "starting"},  {times.math, "the SMs' instructions"},
      {times.latency, "latency"}, {times.dram, "DRAM"},
      {times.l2, "L2"},           {times.power, "the power limit"}};
  const Tile& tile = plan.tile;
  const double matrices = seen.grouped == Grouped::in_m ? 1 : seen.batch;
  const double elements = matrices * seen.m * seen.n * plan.slices / (1 + plan.triangular);
  const double blocks = std::ceil(work.tiles / plan.kernel->family->tiles_per_block(tile));
  const double rounds = std::ceil(blocks / plan.blocks_per_cluster() / plan.resident_clusters);
  const double shared = (plan.stream_k.shares - plan.stream_k.tiles) * plan.cluster.size();
  return {elements / (work.tiles * tile.matrices * tile.m * tile.n),
          (blocks + shared) / (rounds * device.sm_count),
          std::max_element(std::begin(limits), std::end(limits))->second};
}

double unfused_microseconds(double product, const Problem& problem, const Device& device) {
  const double moved = 2 * bytes_of(problem.d, problem.batch, problem.m, problem.n);
  const Segments& segments = problem.segments;
  double products = problem.epilogue.accumulators();
  int passes = problem.epilogue.spec().unfused_passes;
  if (segments.count > products) {
    const bool along_k = segments.axis == Segments::k;
    products = double(along_k ? problem.k : problem.n) / segments.extents[0];
    passes += along_k ? kPassesToAdd : kPassesToConcatenate;
  }
  return products * product + passes * (kPointwiseStart + moved / device.dram_bytes_per_us);
}

Floor floor_of(const Problem& problem, const Device& device) {
  const double batch = problem.batch, m = problem.m, n = problem.n, k = problem.k;
  const double moved =
      bytes_of(problem.a, batch, m, k) + !problem.symmetric * bytes_of(problem.b, batch, k, n) +
      bytes_of(problem.d, batch, m, n) + (problem.has_c ? bytes_of(problem.c, batch, m, n) : 0);
  double rate = device.f16_mma_rate;
  if (problem.is_scaled()) rate = tensor_rate(device, problem.dtype(), problem.precision);
  if (problem.dtype() == DType::f64) rate = std::max(device.f64_rate, device.f64_mma_rate);
  if (problem.dtype() == DType::f32) {
    const bool tensor = problem.precision != Precision::ieee && device.arch >= 80;
    rate = tensor ? tensor_rate(device, DType::f32, problem.precision) : device.f32_rate;
  }
  const double products = (problem.is_grouped() ? 1 : batch) * m * n * k / (1 + problem.symmetric);
  return {moved / device.dram_bytes_per_us,
          products / (rate * device.sm_count * device.cycles_per_us)};
}

}  // namespace cutlass_ops
