#include "core/families/family.h"

#include "core/triangle.h"

namespace cutlass_ops {

// From sm80 on, every 16-bit tensor core instruction adds 16 values of K at a time, alike. TF32 is
// rounded in another way on Hopper. A tile on CUDA cores has one chain of multiply-adds.
int Family::whole_k_rank(const Kernel& kernel, const Device&) const {
  if (divides_k(kernel)) return 0;
  if (!uses_tensor_cores(kernel)) return 2;
  return kernel.precision == Precision::ieee ? std::min(kernel.arch, 80) : 100 + kernel.arch;
}

void Family::arrange(Plan& plan, const Problem& problem, const Device& device) const {
  set_bands(plan, problem, device, problem.m >= problem.n);
}

void Family::set_bands(Plan& plan, const Problem& problem, const Device& device, bool along_m,
                       double least_width) {
  const Tile& tile = plan.tile;
  const bool is_folded = plan.triangular && along_m != Triangle(problem.m, plan).upper;
  const double breadth = (along_m ? problem.n : problem.m) / (1 + is_folded);
  const double step = along_m ? tile.n * plan.cluster.n : tile.m * plan.cluster.m;
  const double width =
      std::max(least_width,
               std::sqrt(double(device.sm_count) * plan.kernel->blocks_per_sm * tile.m * tile.n));
  plan.raster = along_m ? Raster::along_m : Raster::along_n;
  const double bands = std::max(1.0, std::round(breadth / width));
  // The scheduler evens out the bands of each group.
  plan.swizzle = std::ceil(problem.grouped == Grouped::in_m ? width / step
                                                            : std::ceil(breadth / step) / bands);
}

// Splitting K pays only by filling the GPU, so the counts worth a look are those that fill waves.
void Family::add_splits(const Plan& whole, const Problem& problem, const Device&, int64_t forced,
                        std::vector<Plan>& plans) const {
  plans.push_back(split_plan(whole, problem, std::max<int64_t>(forced, 1)));
  if (forced > 0) return;
  const int64_t slots = whole.resident_clusters * whole.cluster.size() * tiles_per_sm(whole);
  const int64_t tiles = tile_count(whole, problem), most = whole.padded_k / (2 * whole.tile.k);
  int64_t previous = 1;
  const int most_quarters = 4 * most_split_waves(*whole.kernel);
  for (int quarter_waves = 1; quarter_waves <= most_quarters;
       quarter_waves += std::min(quarter_waves, 4)) {
    const int64_t slices = std::min(most, slots * quarter_waves / 4 / tiles);
    if (slices > previous) plans.push_back(split_plan(whole, problem, slices));
    previous = std::max(previous, slices);
  }
}

double Family::peak_rate(const Kernel& kernel, const Device& device) const {
  return kernel.dtype == DType::f64 ? device.f64_rate : device.f32_rate;
}

}  // namespace cutlass_ops
