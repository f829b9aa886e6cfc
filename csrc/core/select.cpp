#include "core/select.h"

#include <algorithm>
#include <stdexcept>

#include "core/cost.h"

namespace cutlass_ops {
namespace {

// Tile indices are int32, with room for a persistent block to step past the end.
constexpr int64_t kMaxTiles = kMaxExtent - (1 << 16);

bool has_product(const Problem& problem) {
  return problem.batch > 0 && problem.m > 0 && problem.n > 0 && problem.k > 0;
}

bool fits_grid(const Plan& plan, const Problem& problem) {
  return plan.kernel->kind == Kind::direct || tile_count(plan, problem) <= kMaxTiles / plan.slices;
}

// Splitting K pays only by filling the GPU, so the counts worth a look are those that fill waves.
template <class Visit>
void for_each_split(const Plan& whole, const Problem& problem, const Device& device, int64_t forced,
                    Visit visit) {
  const Kernel& kernel = *whole.kernel;
  const Plan asked = split_plan(whole, problem, std::max<int64_t>(forced, 1));
  if (kernel.kind == Kind::streamk && fits_grid(asked, problem)) {
    const Plan few = stream_k_plan(asked, problem, device, 2);
    const Plan many = stream_k_plan(asked, problem, device, 4);
    visit(few);
    if (many.stream_k.clusters > few.stream_k.clusters) visit(many);
    return;
  }
  visit(asked);
  if (forced > 0) return;

  const int64_t per_sm = kernel.kind == Kind::direct ? 1024 / whole.tile.k : kernel.blocks_per_sm;
  const int64_t slots = device.sm_count * per_sm, tiles = tile_count(whole, problem);
  const int64_t most = whole.padded_k / (2 * whole.tile.k);
  int64_t previous = 1;
  for (const int quarter_waves : {1, 2, 4, 8, 12, 16}) {
    const int64_t slices = std::min(most, slots * quarter_waves / 4 / tiles);
    if (slices > previous) visit(split_plan(whole, problem, slices));
    previous = std::max(previous, slices);
  }
}

[[noreturn]] void refuse(const Menu& menu, const Problem& problem, const Device& device,
                         const Request& request) {
  if (const Kernel* kernel = request.kernel) {
    const Obstacle found = obstacle(menu, *kernel, problem, device);
    throw std::runtime_error(
        std::string("gemm: kernel ") + kernel->name + " cannot run this problem: " +
        explain(found == Obstacle::none ? Obstacle::too_large : found, *kernel, problem, device));
  }
  const std::string gpu = "this GPU (sm" + std::to_string(device.arch) + ")";
  if (device.arch < 70) throw std::runtime_error("gemm: " + gpu + " is older than sm70");
  throw std::runtime_error(std::string("gemm: no ") + name_of(problem.dtype()) +
                           " kernel was built for " + gpu + ". " + rebuild_command(device.arch));
}

template <class Visit>
void for_each_plan(const Menu& menu, const Problem& problem, const Device& device,
                   const Request& request, Visit visit) {
  if (request.kernel && obstacle(menu, *request.kernel, problem, device) != Obstacle::none) {
    refuse(menu, problem, device, request);
  }
  if (!has_product(problem)) return visit(Plan{});

  bool found = false;
  const Problem orientations[] = {problem, swapped(problem)};
  for (const Kernel& kernel : menu.kernels) {
    if (request.kernel && request.kernel != &kernel) continue;
    if (obstacle(menu, kernel, problem, device) != Obstacle::none) continue;
    for (const bool swap : {false, true}) {
      const Problem& seen = orientations[swap];
      const auto weigh = [&](Plan plan) {
        if (!fits_grid(plan, seen)) return;
        plan.microseconds = estimate_microseconds(plan, seen, device);
        if (request.fusion && !plan.can_fuse(*request.fusion)) {
          plan.microseconds += pointwise_microseconds(problem, device);
        }
        found = true;
        visit(plan);
      };
      for (const Plan& whole : whole_plans(kernel, seen, device, swap)) {
        for_each_split(whole, seen, device, request.slices, weigh);
      }
    }
  }
  if (!found) refuse(menu, problem, device, request);
}

bool cheaper(const Plan& left, const Plan& right) { return left.microseconds < right.microseconds; }

}  // namespace

Plan select(const Menu& menu, const Problem& problem, const Device& device,
            const Request& request) {
  std::optional<Plan> best;
  for_each_plan(menu, problem, device, request, [&](const Plan& plan) {
    if (!best || cheaper(plan, *best)) best = plan;
  });
  return *best;
}

std::vector<Plan> candidates(const Menu& menu, const Problem& problem, const Device& device,
                             const Request& request) {
  std::vector<Plan> plans;
  for_each_plan(menu, problem, device, request, [&](const Plan& plan) { plans.push_back(plan); });
  std::stable_sort(plans.begin(), plans.end(), cheaper);
  return plans;
}

}  // namespace cutlass_ops
