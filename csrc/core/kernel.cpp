#include "core/kernel.h"

#include <algorithm>

#include "core/families/family.h"

namespace cutlass_ops {
namespace {

constexpr int kHopper = 90;

bool suits_arch(const Kernel& kernel, int arch) {
  return kernel.arch == kHopper ? arch == kHopper : arch >= kernel.arch;
}

bool has_code_for(const Menu& menu, const Kernel& kernel, int arch) {
  const auto as_ptx = [&](int target) { return kernel.arch <= target && target <= arch; };
  const auto as_binary = [&](int target) { return as_ptx(target) && target / 10 == arch / 10; };
  return kernel.built &&
         (std::any_of(menu.binary_archs.begin(), menu.binary_archs.end(), as_binary) ||
          std::any_of(menu.ptx_archs.begin(), menu.ptx_archs.end(), as_ptx));
}

}  // namespace

// The widest tile has room for one scale for each block of b, but not for each column.
bool Kernel::takes_scales(const Problem& problem) const {
  if (problem.span_of_k() == Scaling::all) return true;
  return dtype == DType::e4m3 && problem.span_of_k() == Scaling::block &&
         (tile.n <= kScaleBlock || problem.b_scaling.outer != Scaling::one ||
          problem.b_scaling.marked);
}

bool Menu::serves(const Problem& problem, const Device& device) const {
  return std::any_of(kernels.begin(), kernels.end(), [&](const Kernel& kernel) {
    return obstacle(*this, kernel, problem, device) == Obstacle::none;
  });
}

const Kernel* Menu::find(std::string_view name) const {
  for (const Kernel& kernel : kernels) {
    if (kernel.name == name) return &kernel;
  }
  return nullptr;
}

Menu Menu::built_for(int arch) const {
  Menu menu{kernels, {arch}, {}};
  for (Kernel& kernel : menu.kernels) kernel.built = suits_arch(kernel, arch);
  return menu;
}

Obstacle obstacle(const Menu& menu, const Kernel& kernel, const Problem& problem,
                  const Device& device) {
  if (kernel.dtype != problem.dtype()) return Obstacle::dtype;
  if (!kernel.family->serves(kernel, problem.grouped)) return Obstacle::groups;
  if (!kernel.takes_scales(problem) &&
      (problem.is_grouped() || !kernel.takes_scales(swapped(problem))))
    return Obstacle::scales;
  if (kernel.precision != Precision::ieee && kernel.precision != problem.precision) {
    return Obstacle::precision;
  }
  if (!suits_arch(kernel, device.arch)) return Obstacle::arch;
  if (kernel.shared_bytes > device.shared_bytes) return Obstacle::shared_memory;
  if (!has_code_for(menu, kernel, device.arch)) return Obstacle::not_built;
  if (std::max({problem.m, problem.n, problem.k}) > kernel.family->most_extent()) {
    return Obstacle::too_large;
  }
  if (problem.k > kernel.family->most_k()) return Obstacle::long_k;
  return Obstacle::none;
}

std::string explain(Obstacle obstacle, const Kernel& kernel, const Problem& problem,
                    const Device& device) {
  using std::to_string;
  const std::string gpu = "sm" + to_string(device.arch);
  switch (obstacle) {
    case Obstacle::dtype:
      return std::string("it takes ") + name_of(kernel.dtype) + ", not " + name_of(problem.dtype());
    case Obstacle::groups:
      return std::string("it takes no groups in ") + (problem.grouped == Grouped::in_m ? "M" : "K");
    case Obstacle::scales:
      return "it takes no scales of these shapes";
    case Obstacle::precision:
      return std::string("it computes in ") + name_of(kernel.precision) +
             ", but the precision is " + name_of(problem.precision);
    case Obstacle::arch:
      return "it needs sm" + to_string(kernel.arch) + (kernel.arch == kHopper ? "" : " or newer") +
             ", and the GPU is " + gpu;
    case Obstacle::shared_memory:
      return "it needs " + to_string(kernel.shared_bytes) + " bytes of shared memory, and " + gpu +
             " has " + to_string(device.shared_bytes);
    case Obstacle::not_built:
      return "it was not built for " + gpu + ". " + rebuild_command(device.arch);
    case Obstacle::too_large:
      return "it takes extents and tile counts up to " + to_string(kernel.family->most_extent());
    case Obstacle::long_k:
      return "it takes K up to " + to_string(kernel.family->most_k()) + ", not " +
             to_string(problem.k);
    default:
      return "it can run";
  }
}

std::string rebuild_command(int arch) {
  return "Rebuild in the source folder: CUTLASS_OPS_KERNELS=all TORCH_CUDA_ARCH_LIST=" +
         std::to_string(arch / 10) + "." + std::to_string(arch % 10) +
         " pip install --force-reinstall --no-deps .";
}

}  // namespace cutlass_ops
