// The TMA and wgmma kernels. wgmma_cost.cpp has their time.
#include "core/families/family.h"
#include "core/families/wgmma_cost.h"
#include "core/group_limits.h"

namespace cutlass_ops::families {
namespace {

constexpr int64_t kMaxTmaStrideBytes = int64_t{1} << 40;
// With so many, what the last one wastes does not matter.
constexpr int kManyWaves = 32;
constexpr int kJoinedSlices[] = {2, 4};
// An int32 holds the sum of so many products of int8.
constexpr int kMostIntegerK = (1 << 17) - kScaleBlock;

struct Wgmma : Family {
  bool can_load(const Kernel&, const Matrix& matrix, int64_t) const override {
    return std::max(matrix.row_stride, matrix.batch_stride) <
           kMaxTmaStrideBytes / size_of(matrix.dtype);
  }

  // TF32 wgmma reads only K-major operands.
  bool reads_each_order(const Kernel& kernel) const override { return kernel.dtype != DType::f32; }
  bool uses_tensor_cores(const Kernel&) const override { return true; }
  bool divides_k(const Kernel&) const override { return false; }

  double peak_rate(const Kernel& kernel, const Device& device) const override {
    return cost::tensor_rate(device, kernel.dtype, kernel.precision);
  }
};

// An epilogue takes a tile of the full width, and no tile may lie in two segments.
std::vector<Tile> widest_that_fits(const Kernel& kernel, const Problem& problem) {
  const Segments& segments = problem.segments;
  const bool is_divided = segments.axis == Segments::n && problem.epilogue.accumulators() == 1;
  const int64_t* const last = segments.extents + is_divided * (segments.count - 1);
  const int least = problem.epilogue.is_linear() ? kernel.least_n : kernel.tile.n;
  for (Tile tile = kernel.tile; tile.n >= least; tile.n -= kernel.step_n) {
    if (std::all_of(segments.extents, last, [&](int64_t n) { return n % tile.n == 0; }))
      return {tile};
  }
  return {};
}

// Ours, in which two warp groups share each tile.
struct Cooperative : Wgmma {
  // For a weight's float32 gradient. TMA must store all of it, in whole boxes.
  bool can_add_in_place(const Plan& plan, const Problem& problem) const override {
    const bool is_one_store = !plan.partials.in_workspace() && plan.slices == 1 &&
                              plan.passes == 1 && !plan.triangular && !plan.mirrored;
    return plan.kernel->layout_a == Layout::col && problem.widens_result() && is_one_store &&
           plan.tile.n % 64 == 0 && problem.batch == 1 && problem.m > 1 && !problem.d.scattered &&
           problem.d.col_stride == 1 && has_whole_vectors(problem.d, problem.n);
  }

  bool can_mirror_tiles(const Problem& problem) const override {
    return problem.d.col_stride == 1 && has_whole_vectors(problem.d, problem.n);
  }

  int most_cluster_side() const override { return kMaxClusterSide; }
  bool stores_columns() const override { return true; }

  // The widths worth a look divide N evenly, among the fewest tiles or among all that the last wave
  // has room for. Whole cache lines are stored sooner.
  std::vector<Tile> tiles(const Plan& sourced, const Problem& problem, const Device& device,
                          bool) const override {
    const Kernel& kernel = *sourced.kernel;
    if (!problem.epilogue.is_linear() || problem.segments.along(Segments::n))
      return widest_that_fits(kernel, problem);
    std::vector<Tile> tiles;
    const auto add = [&](int64_t count, int step) {
      if (count < 1) return;
      Tile tile = kernel.tile;
      tile.n =
          std::clamp<int64_t>(round_up(ceil_div(problem.n, count), step), kernel.least_n, tile.n);
      add_if_new(tiles, tile);
    };
    const int64_t down = problem.batch * ceil_div(problem.m, kernel.tile.m);
    const int64_t fewest = ceil_div(problem.n, kernel.tile.n);
    add(fewest, std::max<int>(kernel.step_n, kCacheLineBytes / size_of(problem.d.dtype)));
    add(fewest, kernel.step_n);
    if (down >= kManyWaves * device.sm_count / fewest || problem.is_grouped()) return tiles;
    // No formula tells which width fills a triangle's last wave.
    if (sourced.triangular) {
      for (int n = kernel.tile.n; n >= kernel.least_n; n -= std::max(kernel.step_n, 16)) {
        add_if_new(tiles, {kernel.tile.m, n, kernel.tile.k});
      }
      return tiles;
    }
    const int64_t room = round_up(down * fewest, device.sm_count) / down;
    add(room, kernel.step_n);
    add(room / 2 * 2, kernel.step_n);
    for (const int slices : kJoinedSlices) {
      const int64_t count = device.resident_clusters(slices) / down;
      if (count >= fewest && slices <= kernel.most_joined) add(count, kernel.step_n);
    }
    return tiles;
  }

  std::vector<Cluster> clusters(const Tile& tile, const Problem& problem,
                                const Device& device) const override {
    const int64_t down = ceil_div(problem.m, tile.m);
    // Gathered rows cannot be multicast.
    const int64_t across = problem.gathers_a ? 1 : ceil_div(problem.n, tile.n);
    // A wide 8-bit tile is over 1% faster if b is the operand that is multicast.
    const bool shares_b = size_of(problem.dtype()) == 1 && tile.n > tile.m && down % 2 == 0;
    std::vector<Cluster> clusters;
    for (int m = 1; m <= kMaxClusterSide && m / 2 < down; m *= 2) {
      for (int n = 1; n <= kMaxClusterSide && n / 2 < across; n *= 2) {
        if (shares_b && m == 1 && n > 1) continue;
        if (m * n <= kMaxClusterSize && device.resident_clusters(m * n) > 0)
          clusters.push_back({m, n});
      }
    }
    return clusters;
  }

  // Hopper's L2 merges the requests of neighbouring blocks for the same cache lines unless they are
  // multicast, which is worth a fifth of a 128 x 128 kernel's time. So long runs of consecutive
  // clusters share the operand that is not multicast, or else the larger one.
  void arrange(Plan& plan, const Problem& problem, const Device& device) const override {
    const Tile& tile = plan.tile;
    const bool along_m = problem.grouped == Grouped::in_m ? false
                         : plan.cluster.size() > 1        ? plan.cluster.m >= plan.cluster.n
                         : tile.m != tile.n               ? tile.m > tile.n
                                                          : problem.m >= problem.n;
    const double step = along_m ? tile.n * plan.cluster.n : tile.m * plan.cluster.m;
    const double run = tile.m * tile.n <= 128 * 128 ? 32 : tile.m * tile.n < 128 * 256 ? 16 : 8;
    const double cached = device.operand_cache_bytes() / (problem.k * size_of(problem.dtype()));
    set_bands(plan, problem, device, along_m, std::max(run * step, cached));
  }

  // Slices that fit in one wave are joined. They add up as floats, so int8 has the fewest.
  void add_splits(const Plan& whole, const Problem& problem, const Device& device, int64_t forced,
                  std::vector<Plan>& plans) const override {
    if (problem.dtype() == DType::i8) {
      const bool may_wrap = problem.d.dtype == DType::i32;
      return plans.push_back(
          split_plan(whole, problem, may_wrap ? 1 : ceil_div(problem.k, kMostIntegerK)));
    }
    Family::add_splits(whole, problem, device, forced, plans);
    for (const int slices : kJoinedSlices) {
      if (slices > whole.kernel->most_joined || whole.cluster.size() > 1 ||
          tile_count(whole, problem) > device.resident_clusters(slices)) {
        continue;
      }
      Plan plan = sliced_plan(whole, slices);
      if (plan.slices != slices) continue;
      const auto same = [&](const Plan& other) { return other.slices == slices; };
      const auto kept_end = std::remove_if(plans.begin(), plans.end(), same);
      if (kept_end == plans.end() && forced > 0) continue;
      plans.erase(kept_end, plans.end());
      plan.joined = true;
      plan.resident_clusters = device.resident_clusters(slices);
      plans.push_back(plan);
    }
  }

  // In one wave each cluster has one tile, and the GPU itself deals the clusters out. If every
  // other wave sums K backward, it starts on what L2 still holds from the one before.
  void finish(Plan& plan, const Problem& problem, const Device& device,
              bool any_order) const override {
    const int64_t tiles = tile_count(plan, problem) / plan.cluster.size() * plan.stored_slices();
    plan.drawn = problem.is_grouped() ||
                 tiles - plan.stream_k.tiles + plan.stream_k.shares > plan.resident_clusters;
    // With one tile for each block, nothing is stored until all is loaded.
    const int stage_bytes = (plan.tile.m + plan.tile.n) * plan.tile.k * size_of(problem.dtype());
    const auto stages_in = [&](int room) { return std::min(kMaxStages, room / stage_bytes); };
    const int own = stages_in(plan.kernel->stage_room);
    const int all = stages_in(plan.kernel->stage_room + plan.kernel->staging_bytes);
    plan.borrows_staging = !plan.drawn && plan.stream_k.shares == 0 && all > own;
    plan.stages = plan.borrows_staging ? all : own;
    // In one band a block finds its tile soonest, and one wave reads each operand only once anyway.
    if (!plan.drawn && !plan.triangular) {
      const bool along_m = plan.raster == Raster::along_m;
      plan.swizzle = along_m ? ceil_div(problem.n, plan.tile.n * plan.cluster.n)
                             : ceil_div(problem.m, plan.tile.m * plan.cluster.m);
    }
    const double side = std::sqrt(device.sm_count * plan.tile.m * plan.tile.n);
    const double in_use = 2 * side * plan.slice_k * size_of(problem.dtype());
    plan.alternates_k = any_order && plan.drawn && problem.grouped != Grouped::in_k &&
                        in_use > 2 * device.operand_cache_bytes();
    if (!problem.is_scaled() || problem.grouped != Grouped::in_k) return;
    plan.scratch.bytes = (problem.m + problem.n) * edge_columns(problem.batch);
    append_to_workspace(plan, plan.scratch);
  }

  // Half of the time, the second warp group has none of the rows and skips the tile.
  int spared_rows(const Tile& tile) const override { return tile.m == 128 ? 32 : 0; }

  cost::Times times(const cost::Work& work) const override { return wgmma_times(work, false); }
};

struct Pingpong : Cooperative {
  int spared_rows(const Tile&) const override { return 0; }
  cost::Times times(const cost::Work& work) const override { return wgmma_times(work, true); }
};

class StreamKCooperative : public Cooperative {
  bool divides_k(const Kernel&) const override { return true; }

  void add_splits(const Plan& whole, const Problem& problem, const Device&, int64_t slices,
                  std::vector<Plan>& plans) const override {
    const Plan asked = split_plan(whole, problem, std::max<int64_t>(slices, 1));
    if (!fits_grid(asked, problem)) return;
    const Plan few = shared_out(asked, problem, 2), many = shared_out(asked, problem, 4);
    plans.push_back(few);
    if (many.stream_k.shares > few.stream_k.shares) plans.push_back(many);
  }

  // With the tiles of the last, partial wave shared among up to `ways` clusters each.
  static Plan shared_out(Plan plan, const Problem& problem, int ways) {
    const int size = plan.cluster.size(), clusters = plan.resident_clusters;
    const int tiles = tile_count(plan, problem) / size * plan.slices % clusters;
    const int64_t steps = tiles * ceil_div(plan.slice_k, plan.tile.k);
    const int shares = std::min<int64_t>({clusters, tiles * ways, steps / 2});
    if (shares <= tiles || steps > kMaxExtent) return plan;
    plan.stream_k = {tiles, shares};
    plan.scratch.bytes = plan.stream_k.flag_bytes(size) +
                         int64_t(shares) * size * plan.tile.m * plan.tile.n * sizeof(float);
    append_to_workspace(plan, plan.scratch);
    return plan;
  }
};

// CUTLASS's own cooperative kernel, as a baseline. Its epilogue is fixed when it is compiled.
struct Stock : Wgmma {
  bool takes_triangles() const override { return false; }
  bool runs_unforced(const Problem&) const override { return false; }

  void finish(Plan& plan, const Problem& problem, const Device&, bool) const override {
    const auto suits = [&](const Matrix& matrix) {
      return matrix.dtype == problem.dtype() && matrix.col_stride == 1 &&
             matrix.row_stride >= problem.n && has_whole_vectors(matrix, problem.n) &&
             can_load(*plan.kernel, matrix, problem.n);
    };
    const bool stores = suits(problem.d) && (!problem.has_c || suits(problem.c));
    if (!stores && plan.slices == 1) plan = with_partials(plan, problem);
  }

  // Its slices are launched one after another.
  cost::Times times(const cost::Work& work) const override {
    cost::Times times = wgmma_times(work, false);
    times.math *= work.plan.slices;
    return times;
  }
};

}  // namespace

const Family& cooperative() { return instance<Cooperative>(); }
const Family& pingpong() { return instance<Pingpong>(); }
const Family& streamk() { return instance<StreamKCooperative>(); }
const Family& stock() { return instance<Stock>(); }

}  // namespace cutlass_ops::families
