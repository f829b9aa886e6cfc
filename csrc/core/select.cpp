#include "core/select.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <tuple>

#include "core/cost.h"
#include "core/families/family.h"

namespace cutlass_ops {
namespace {

// A needless copy can be a little faster, but is worth its memory only if the build lacks kernels.
constexpr double kReluctanceToCopy = 4;
constexpr double kMostGainOfClusters = 1.35;
constexpr double kTrustAtAnotherM = 1.15;
// What more exact sums may cost: this factor or, with many slices, so many microseconds.
constexpr double kPriceOfShortSums = 1.03, kPriceOfManySlices = 3;
constexpr int kManySlices = 8;
// Shorter sums than this are exact enough.
constexpr int kLongSlice = 512;
// Of the wide sums that a triangle takes if there is a c.
constexpr double kMostBytesOfTriangle = 1 << 30;

// The driver of epilogues moves whole aligned vectors of contiguous rows, and sums K in one slice.
bool can_fuse(const Kernel& kernel, const Problem& p, const Request& request) {
  if (!p.suits_fusion || (p.batch > 1 && !p.is_grouped()) ||
      p.segments.count > std::max(kernel.most_segments, p.epilogue.accumulators()) ||
      as_fused(p).n > kernel.family->most_extent()) {
    return false;
  }
  if (p.segments.low_rank && !kernel.takes_low_rank) return false;
  if (p.epilogue.is_linear()) return !kernel.is_variant;
  const int size = size_of(p.dtype());
  return kernel.epilogue == p.epilogue.index && request.slices <= 1 && p.d.col_stride == 1 &&
         !p.d.scattered && p.d.alignment == kVectorBytes &&
         p.d.row_stride * size % kVectorBytes == 0 &&
         (p.epilogue.spec().pads_rows || p.n * size % kVectorBytes == 0);
}

// Nothing repacks a segment, or rows that are gathered. Whether a single row needs that must not
// differ from whether several do.
bool reads_as_it_must(const Plan& fused, const Problem& p) {
  const int size = size_of(p.dtype());
  const auto is_whole = [&](int64_t k) { return k * size % kVectorBytes == 0; };
  const int64_t* const extents = p.segments.extents;
  if (p.segments.along(Segments::k) &&
      (fused.a.in_workspace() || !std::all_of(extents, extents + kMaxSegments, is_whole))) {
    return false;
  }
  if (p.segments.low_rank && (fused.a.in_workspace() || fused.b.in_workspace() || !is_whole(p.k) ||
                              !is_whole(p.segments.low_rank))) {
    return false;
  }
  const bool can_gather = fused.kernel->gathers && !fused.a.in_workspace() && is_whole(p.k) &&
                          p.a.row_stride * size <= kMaxExtent;
  return (p.segments.count == 1 || !fused.b.in_workspace()) && (!p.gathers_a || can_gather);
}

// The rows that serve groups have the scheduler for it.
bool takes_bound(const Kernel& kernel, const Problem& p, bool swap) {
  if (p.batch > 1 || kernel.arch != 90 || p.is_scaled()) return false;
  return p.bounded == Bounded::in_m ? kernel.grouped == Grouped::in_m && !swap
                                    : kernel.grouped == Grouped::in_k;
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

// Tensor cores round each sum toward zero, so the error grows with the length of a slice. Only a
// float32 result of 16-bit operands has the bits to show it, and it is far above torch's only on
// unaligned shapes, which cuBLAS slices finely.
bool gains_by_short_sums(const Plan& plan, const Problem& problem) {
  return problem.widens_result() && !problem.is_aligned() && plan.slice_k >= kLongSlice &&
         plan.kernel->family->uses_tensor_cores(*plan.kernel) &&
         !plan.kernel->family->divides_k(*plan.kernel);
}

// A kernel on the problem as it is, swapped, fused or as a triangle.
struct Way {
  Plan sourced;
  const Problem* problem;
};

// A way with one of its tiles, and the lowest estimate of its plans.
struct Tiling {
  const Way* way;
  Tile tile;
  double lowest = INFINITY;
};

// Fusing rounds once less, so with K whole it must not depend on M either.
int whole_k_rank(const Way& way, const Device& device) {
  const Kernel& kernel = *way.sourced.kernel;
  return kernel.family->whole_k_rank(kernel, device) + way.sourced.fused;
}

// The three products come in another order if a and b trade places.
bool commutes(const Kernel& kernel) { return kernel.precision != Precision::tf32x3; }

// Whether a value gets the bits of its mirror image, if all tiles sum K in one direction.
bool sums_symmetrically(const Kernel& kernel) {
  return !kernel.family->divides_k(kernel) && commutes(kernel);
}

// Near the diagonal two tiles then store each value, so they must agree on it.
bool can_mirror_tiles(const Plan& plan, const Problem& problem) {
  return plan.triangular && plan.passes == 1 && !plan.partials.in_workspace() &&
         sums_symmetrically(*plan.kernel) && plan.kernel->family->can_mirror_tiles(problem);
}

class Search {
 public:
  Search(const Menu& menu, const Problem& problem, const Device& device, const Request& request)
      : problem_(problem),
        fused_(as_fused(problem)),
        orientations_{unfused(problem), swapped(unfused(problem))},
        menu_(menu),
        device_(device),
        request_(request) {
    for (const Kernel& kernel : menu.kernels) {
      if (request.kernel ? request.kernel != &kernel : !kernel.family->runs_unforced(problem))
        continue;
      if (obstacle(menu, kernel, problem, device) != Obstacle::none) continue;
      const auto add = [&](const Problem& seen, bool swap) {
        if (!kernel.takes_scales(seen)) return;
        ways_.push_back({sourced_plan(kernel, seen, swap, request.whole_k), &seen});
        if (takes_bound(kernel, seen, swap)) ways_.back().sourced.bounded = seen.bounded;
      };
      if (can_fuse(kernel, problem, request)) {
        add(fused_, false);
        const bool has_tile =
            !problem.segments.along(Segments::n) || !tiles_of(ways_.back()).empty();
        if (!has_tile || !reads_as_it_must(ways_.back().sourced, problem)) {
          ways_.pop_back();
        } else if (request.kernel) {
          break;
        }
      }
      if (kernel.is_variant && !request.kernel) continue;
      add(orientations_[0], false);
      if (problem.symmetric) {
        make_symmetric();
      } else if (!problem.is_grouped() && (commutes(kernel) || !request.whole_k)) {
        add(orientations_[1], true);
      }
    }
    const auto ignores_bound = [](const Way& way) { return way.sourced.bounded == Bounded::no; };
    if (!std::all_of(ways_.begin(), ways_.end(), ignores_bound))
      ways_.erase(std::remove_if(ways_.begin(), ways_.end(), ignores_bound), ways_.end());
    // Groups have K whole, and so always take tensor cores and fuse where they can. So does a
    // low-rank term, which would cost the host another call.
    if (request.whole_k || problem.is_grouped() || problem.segments.low_rank)
      keep_ways_that_sum_alike();
  }

  std::vector<Plan> all(const Kernel* only = nullptr) const {
    std::vector<Plan> plans;
    for (const Way& way : ways_) {
      if (only && way.sourced.kernel != only) continue;
      for (const Tile& tile : tiles_of(way)) {
        for_each_plan({&way, tile}, [&](const Plan& plan) { plans.push_back(plan); });
      }
    }
    return plans;
  }

  // A new shape must not take long, so only the tilings that do well alone are tried in clusters.
  Plan best() const {
    Plan best;
    double lowest = INFINITY;
    const auto copies = [](const Way& way) { return copies_needlessly(way.sourced, *way.problem); };
    const auto weigh = [&](Tiling& tiling, const Cluster& cluster) {
      const double reluctance = copies(*tiling.way) ? kReluctanceToCopy : 1;
      for_each_plan(tiling, cluster, [&](const Plan& plan) {
        tiling.lowest = std::min(tiling.lowest, reluctance * plan.microseconds);
        if (tiling.lowest < lowest) std::tie(lowest, best) = std::tie(tiling.lowest, plan);
      });
    };
    std::vector<Tiling> tilings;
    const double least = floor_of(orientations_[0], device_).longer() + cost::kRepackStart;
    for (const bool copying : {false, true}) {
      if (copying && lowest <= kReluctanceToCopy * least) break;
      for (const Way& way : ways_) {
        if (copies(way) != copying) continue;
        for (const Tile& tile : tiles_of(way)) weigh(tilings.emplace_back(Tiling{&way, tile}), {});
      }
    }
    if (!best.kernel) refuse(menu_, orientations_[0], device_, request_);

    const double promising = kMostGainOfClusters * lowest;
    for (Tiling& tiling : tilings) {
      if (tiling.lowest > promising) continue;
      for (const Cluster& cluster : clusters_of(tiling)) {
        if (cluster.size() > 1) weigh(tiling, cluster);
      }
    }
    return gains_by_short_sums(best, orientations_[0]) ? most_exact_affordable(best, tilings)
                                                       : best;
  }

 private:
  // The last way computes both triangles, alike unless its sums depend on the tile. Another takes
  // one.
  void make_symmetric() {
    Way triangle = ways_.back();
    const Kernel& kernel = *triangle.sourced.kernel;
    ways_.back().sourced.mirrored = !problem_.has_c && !sums_symmetrically(kernel);
    triangle.sourced.triangular = triangle.sourced.mirrored = true;
    const double sums = double(problem_.batch) * problem_.m * problem_.m *
                        size_of(accumulator_of(problem_.dtype()));
    const bool suits_c = sums <= kMostBytesOfTriangle && (commutes(kernel) || !request_.whole_k);
    if (kernel.family->takes_triangles() && (suits_c || !problem_.has_c)) ways_.push_back(triangle);
  }

  Plan most_exact_affordable(const Plan& fastest, const std::vector<Tiling>& tilings) const {
    const auto rank = [](const Plan& plan) { return std::pair(-plan.slices, plan.microseconds); };
    const double for_few = kPriceOfShortSums * fastest.microseconds;
    const double for_many = std::max(for_few, fastest.microseconds + kPriceOfManySlices);
    Plan best = fastest;
    for (const Tiling& tiling : tilings) {
      if (tiling.lowest > for_many) continue;
      for_each_plan(tiling, [&](const Plan& plan) {
        const bool affordable =
            plan.microseconds <= (plan.slices >= kManySlices ? for_many : for_few);
        if (affordable && plan.slices > fastest.slices && rank(plan) < rank(best)) best = plan;
      });
    }
    return best;
  }

  template <class Visit>
  void for_each_plan(const Tiling& tiling, Visit visit) const {
    for (const Cluster& cluster : clusters_of(tiling)) for_each_plan(tiling, cluster, visit);
  }

  std::vector<Tile> tiles_of(const Way& way) const {
    const Kernel& kernel = *way.sourced.kernel;
    return kernel.family->tiles(way.sourced, way.sourced.likely(*way.problem, kernel.tile, {}),
                                device_, request_.whole_k);
  }

  std::vector<Cluster> clusters_of(const Tiling& tiling) const {
    return tiling.way->sourced.kernel->family->clusters(
        tiling.tile, tiling.way->sourced.likely(*tiling.way->problem, tiling.tile, {}), device_);
  }

  void keep_ways_that_sum_alike() {
    int highest = 0;
    for (const Way& way : ways_) highest = std::max(highest, whole_k_rank(way, device_));
    const auto differs = [&](const Way& way) { return whole_k_rank(way, device_) < highest; };
    ways_.erase(std::remove_if(ways_.begin(), ways_.end(), differs), ways_.end());
  }

  template <class Visit>
  void for_each_plan(const Tiling& tiling, const Cluster& cluster, Visit visit) const {
    const Problem problem = tiling.way->sourced.likely(*tiling.way->problem, tiling.tile, cluster);
    const Plan whole = whole_plan(tiling.way->sourced, tiling.tile, cluster, problem, device_);
    const Family& family = *whole.kernel->family;
    const bool needs_pass = problem_.has_fusion() && !whole.fused;
    const bool any_order = !request_.whole_k && !request_.kernel && request_.slices == 0 &&
                           whole.triangular == problem.symmetric;
    splits_.clear();
    if (request_.whole_k || !problem.epilogue.is_linear() || problem.is_grouped() ||
        whole.bounded == Bounded::in_k) {
      splits_.push_back(whole);
    } else if (whole.bounded == Bounded::in_m) {
      splits_.push_back(split_plan(whole, problem, std::max<int64_t>(request_.slices, 1)));
    } else {
      family.add_splits(whole, problem, device_, request_.slices, splits_);
    }
    for (Plan& plan : splits_) {
      if (!family.fits_grid(plan, problem)) continue;
      // c need not be symmetric, so it joins each half of the result after the mirroring.
      if (plan.triangular && problem.has_c && !plan.partials.in_workspace())
        plan = with_partials(plan, problem);
      plan.mirrors_tiles = can_mirror_tiles(plan, problem);
      plan.mirrored &= !plan.mirrors_tiles;
      family.finish(plan, problem, device_, any_order && !plan.mirrors_tiles);
      plan.microseconds = estimate_microseconds(plan, problem, device_);
      if (needs_pass)
        plan.microseconds = unfused_microseconds(plan.microseconds, problem_, device_);
      visit(plan);
    }
  }

  const Problem& problem_;
  const Problem fused_, orientations_[2];
  const Menu& menu_;
  const Device& device_;
  const Request& request_;
  std::vector<Way> ways_;
  mutable std::vector<Plan> splits_;  // keeps its memory from one tile to the next
};

// Of the tuned kernel's plans, the one most like the choice: a later release may list others.
std::optional<Plan> tuned_plan(const Menu& menu, const Problem& problem, const Device& device,
                               const Request& request) {
  if (!request.tuning || request.kernel || request.slices > 0) return std::nullopt;
  const std::optional<Entry> choice = request.tuning->find(problem);
  if (!choice || (request.whole_k && choice->slices > 1)) return std::nullopt;
  const auto unlikeness = [&](const Plan& plan) {
    return std::pair(differences(*choice, plan), plan.microseconds);
  };
  std::optional<Plan> best, fastest;
  for (const Plan& plan : Search(menu, problem, device, request).all(choice->kernel)) {
    if (plan.fused != choice->fused) continue;
    if (!best || unlikeness(plan) < unlikeness(*best)) best = plan;
    if (copies_needlessly(plan, plan.seen(problem))) continue;
    if (!fastest || plan.microseconds < fastest->microseconds) fastest = plan;
  }
  if (!best) return std::nullopt;
  // At another M, the same tiles may need one more wave.
  if (choice->m != problem.m && fastest &&
      best->microseconds > kTrustAtAnotherM * fastest->microseconds) {
    best = fastest;
  }
  best->tuned = true;
  return best;
}

}  // namespace

Plan select(const Menu& menu, const Problem& problem, const Device& device,
            const Request& request) {
  if (request.kernel && obstacle(menu, *request.kernel, problem, device) != Obstacle::none)
    refuse(menu, problem, device, request);
  if (!has_product(problem)) return {};
  if (const auto tuned = tuned_plan(menu, problem, device, request)) return *tuned;
  const Plan best = Search(menu, problem, device, request).best();
  if (best.fused || !problem.has_fusion()) return best;
  // What is left is a bare product, which may have an entry of its own.
  std::optional<Plan> bare = tuned_plan(menu, unfused(problem), device, request);
  if (bare) bare->microseconds = unfused_microseconds(bare->microseconds, problem, device);
  return bare.value_or(best);
}

std::vector<Plan> candidates(const Menu& menu, const Problem& problem, const Device& device,
                             const Request& request) {
  const Plan chosen = select(menu, problem, device, request);
  std::vector<Plan> plans{chosen};
  if (!chosen.kernel) return plans;
  const Choice choice = choice_of(chosen);
  for (const Plan& plan : Search(menu, problem, device, request).all()) {
    const bool is_chosen = plan.kernel == chosen.kernel && plan.triangular == chosen.triangular &&
                           differences(choice, plan) == 0;
    if (!is_chosen) plans.push_back(plan);
  }
  std::stable_sort(plans.begin() + 1, plans.end(), [](const Plan& left, const Plan& right) {
    return left.microseconds < right.microseconds;
  });
  return plans;
}

}  // namespace cutlass_ops
