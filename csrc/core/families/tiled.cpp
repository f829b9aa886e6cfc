// The kernels that take one fixed tile for each block, and whose threads copy their own operands.
#include "core/families/family.h"

namespace cutlass_ops::families {
namespace {

using namespace cost;

constexpr int kMmaK = 16;             // of a 16-bit instruction
constexpr int kElementsPerTrip = 16;  // that a thread reads at once, of unaligned 16-bit rows

// What tells their costs apart. A cost is relative to that of the plain case.
struct Prices {
  double main_loop_cycles;
  double lone_math_cost = 1, element_load_cost = 1, store_cost = 1;
  bool stores_from_registers = false;  // where the result is aligned, and c is at most a bias
  bool pipelined = true;
  double unaligned_store_cost = kUnalignedStoreCost, dram_cost = 1;
  double first_trips = 2, element_trip_cost = 0, edge_cycles = 0;
  // Of a result that is written by columns, where each element is a request of its own.
  double scatter_cost = kScatterCost, scatter_bytes = kSectorBytes;
};

Times tiled_times(const Work& w, const Prices& prices) {
  const Tile& warp = w.kernel.warp;
  const double m = w.tile.m, n = w.tile.n, warps = m * n * w.tile.k / (warp.m * warp.n * warp.k);
  const double k =
      prices.pipelined ? w.tile.k : std::min<double>(w.tile.k, round_up(w.problem.k, kMmaK));
  const double by_elements = m * !strides_aligned(w.plan.a.matrix, kVectorBytes) +
                             n * !strides_aligned(w.plan.b.matrix, kVectorBytes);
  const double step =
      prices.main_loop_cycles * w.shared_traffic(k) / kCacheLineBytes +
      kElementLoadCycles * prices.element_load_cost * by_elements * w.tile.k / kWarp;
  const double element_trips =
      prices.element_trip_cost * by_elements * w.tile.k / (warps * kWarp * kElementsPerTrip);
  const double trips =
      prices.first_trips + w.steps * (1.0 / std::max(1, w.kernel.stages - 1) + element_trips);
  const double way = w.out.col_stride != 1                  ? prices.scatter_cost
                     : strides_aligned(w.out, kVectorBytes) ? 1
                                                            : prices.unaligned_store_cost;
  const bool from_registers = prices.stores_from_registers && warp.k == w.tile.k &&
                              w.out.col_stride == 1 && strides_aligned(w.out, kVectorBytes) &&
                              w.problem.n >= n && (!w.has_c || w.problem.c.row_stride == 0);
  const double store = kStoreCycles * prices.store_cost / kWarp *
                       (from_registers ? kRegisterStoreCost * w.rows * w.cols
                                       : m * n * w.tile.k / warp.k +
                                             w.rows * w.cols * way * (1 + kAddedByC * w.has_c));
  const double inside = std::floor(w.problem.m / m) * std::floor(w.problem.n / n) /
                        (std::ceil(w.problem.m / m) * std::ceil(w.problem.n / n));
  const double setup = kSetupCycles + prices.edge_cycles * (1 - inside);
  const double instructions = warps * setup + w.steps * step + store;
  const double scattered = w.out.col_stride == 1 ? 0 : prices.scatter_bytes * w.rows * w.cols;
  const double resident =
      std::min(w.device.shared_bytes / w.kernel.shared_bytes, w.kernel.blocks_per_sm);
  Times times = w.times_of({w.steps * m * n * k / w.rate, instructions, instructions / warps, trips,
                            w.steps * (w.a_bytes + w.b_bytes) + scattered, resident,
                            std::ceil(w.turns / resident), prices.lone_math_cost});
  times.dram *= w.tiled_dram_cost() * prices.dram_cost;
  return times;
}

struct Simt : Family {
  int least_load_bytes() const override { return kSectorBytes; }
  Times times(const Work& w) const override {
    return tiled_times(w, {kSimtCycles, 1, 1, kSimtStoreCost});
  }
};

struct Simt3x : Simt {
  bool takes_triangles() const override { return false; }

  // Its slices are launched one after another.
  Times times(const Work& w) const override {
    Times times = Simt::times(w);
    for (double* time : {&times.start, &times.math, &times.latency}) *time *= w.plan.slices;
    return times;
  }
};

struct Sliced : Family {
  Times times(const Work& w) const override { return tiled_times(w, {kSlicedCycles}); }
};

struct Dmma : Family {
  bool uses_tensor_cores(const Kernel&) const override { return true; }
  int whole_k_rank(const Kernel& kernel, const Device& device) const override {
    const bool is_fast = kernel.dtype == DType::f64 || device.has_fast_float64();
    return is_fast && !divides_k(kernel) ? kernel.arch : 0;
  }
  // Only float64's math is slow enough to pay for so many partial sums.
  int most_split_waves(const Kernel& kernel) const override {
    return kernel.dtype == DType::f64 ? 6 : Family::most_split_waves(kernel);
  }
  double peak_rate(const Kernel&, const Device& gpu) const override { return gpu.f64_mma_rate; }
  Times times(const Work& w) const override {
    // With half the bytes to move, float32 hides the rest of its main loop behind the math.
    Prices prices{kFloat64DmmaCycles, kLoneDmmaCost, 1, kDmmaStoreCost, true};
    if (w.size == 4) prices = {0, kLoneWideningCost, 1, kDmmaStoreCost, true};
    if (w.tile.n * w.size < kCacheLineBytes && w.tile.n < w.problem.n)
      prices.store_cost *= kPartialLineCost;
    return tiled_times(w, prices);
  }
};

struct MmaSync : Family {
  bool uses_tensor_cores(const Kernel&) const override { return true; }

  double peak_rate(const Kernel& kernel, const Device& device) const override {
    if (kernel.dtype == DType::f64) {
      if (device.f64_mma_rate == 0) return device.f64_rate / 2;
      return kernel.arch < device.arch ? std::min(64.0, device.f64_mma_rate) : device.f64_mma_rate;
    }
    // Volta's instruction is emulated from Ampere on, and only wgmma reaches Hopper's peak.
    double share = kernel.arch < 80 && device.arch > kernel.arch ? 0.6 : 1;
    if (kernel.arch == 70 && device.arch >= 80) share = 0.03;
    if (device.arch == 90) share *= 0.6;
    return share * tensor_rate(device, kernel.dtype, kernel.precision);
  }
};

struct Shallow : MmaSync {
  int64_t most_k() const override { return kMaxUnpipelinedK; }
  Times times(const Work& w) const override {
    Prices prices{kShallowCycles, 1, kShallowElementLoadCost, kShallowStoreCost};
    prices.pipelined = false;
    prices.unaligned_store_cost = kShallowUnalignedStoreCost;
    prices.dram_cost = kShallowDramCost;
    prices.first_trips = kShallowTrips;
    prices.element_trip_cost = kElementTripCost;
    prices.edge_cycles = kShallowEdgeCycles;
    prices.scatter_cost = kShallowScatterCost;
    prices.scatter_bytes = kShallowScatterBytes;
    return tiled_times(w, prices);
  }
};

// CUTLASS 2.x loads only whole vectors.
struct Mma : MmaSync {
  bool can_load(const Kernel& kernel, const Matrix&, int64_t cols) const override {
    return cols % kernel.alignment == 0;
  }

  int k_multiple(const Kernel& kernel, bool whole_k) const override {
    // Its main loop starts with the odd part of K, which would shift what each instruction adds up.
    if (whole_k) return kMmaK;
    return kernel.layout_a == Layout::row || kernel.layout_b == Layout::col ? kernel.alignment : 1;
  }

  int least_load_bytes() const override { return kSectorBytes; }
  Times times(const Work& w) const override {
    constexpr double kLoneFloat64Cost = 1.58;  // of a warp with no other to hide its stalls
    return tiled_times(w, {kMmaCycles, w.size == 8 ? kLoneFloat64Cost : 1});
  }
};

}  // namespace

const Family& simt() { return instance<Simt>(); }
const Family& simt3x() { return instance<Simt3x>(); }
const Family& sliced() { return instance<Sliced>(); }
const Family& dmma() { return instance<Dmma>(); }
const Family& shallow() { return instance<Shallow>(); }
const Family& mma() { return instance<Mma>(); }

}  // namespace cutlass_ops::families
