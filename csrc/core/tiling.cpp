#include "core/tiling.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/smem_layout.h"

namespace cutlass_ops {
namespace {

// A step that keeps tiles of every dtype on 16-byte boundaries.
constexpr int kTileStep = 8;
// Keeps the count of a tile's units within the range of SmallDivisor.
constexpr int kMostPackedElements = 1 << 24;

// Lanes share an element until each has one round of loads left, or the GPU is full.
Tile direct_tile(const Problem& problem, const Device& device) {
  const double elements = double(problem.batch) * problem.m * problem.n;
  int lanes = 1;
  while (lanes < 32 && lanes * 8 < problem.k && elements * lanes < device.sm_count * 1024) {
    lanes *= 2;
  }
  return {1, 1, lanes};
}

// The size of equal parts of `extent`, none larger than `most`, which is a multiple of `step`.
int even_part(int64_t extent, int64_t most, int step) {
  return std::min(extent, round_up(ceil_div(extent, ceil_div(extent, most)), step));
}

int half_of(int extent, int step) {
  return extent > step ? round_up(ceil_div(extent, 2), step) : ceil_div(extent, 2);
}

// Whole matrices while they fit in `room` bytes, or else a part of one: squarish, or a strip of
// rows.
Tile packed_tile(const Plan& plan, const Problem& problem, const Device& device, int room,
                 bool strip = false) {
  const int step = std::max(plan.kernel->tile.m, kTileStep);
  const auto bytes = [&](const Tile& tile) { return staging_of(plan, problem, tile).bytes(); };
  const auto blocks = [&](const Tile& tile) {
    return double(problem.batch) * ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n);
  };
  const auto is_one_pass = [&](const Tile& tile) {
    const Tile& unit = plan.kernel->tile;
    return ceil_div(tile.m, unit.m) * ceil_div(tile.n, unit.n) * lanes_per_unit(unit) <=
           kPackedThreads;
  };

  Tile tile{even_part(problem.m, 4096, step), even_part(problem.n, 4096, step), int(problem.k)};
  while (bytes(tile) > room || (blocks(tile) < device.sm_count && !is_one_pass(tile))) {
    if (tile.m == 1 && tile.n == 1) break;
    int& side = tile.m >= tile.n || (strip && tile.m > step) ? tile.m : tile.n;
    side = half_of(side, step);
  }
  if (tile.m < problem.m || tile.n < problem.n) return tile;

  // Counts of 2, 3, 4, 6, 8, 12 and so on keep every lane busy in each pass.
  const int64_t most = std::min<int64_t>({ceil_div(problem.batch, 2 * device.sm_count), 1024,
                                          kMostPackedElements / (tile.m * tile.n)});
  for (int power = 1; power <= most; power *= 2) {
    for (const int matrices : {power, power + power / 2}) {
      const Tile larger{tile.m, tile.n, tile.k, matrices};
      if (matrices <= most && bytes(larger) <= room) tile = larger;
    }
  }
  return tile;
}

// As deep as a stage has room for, or nothing if not even one step of K fits.
std::optional<Tile> streaming_tile(const Plan& plan, const Problem& problem, int width) {
  const Tile& unit = plan.kernel->tile;
  const int workers = kStreamingThreads / lanes_per_unit(unit);
  const int step = std::max(unit.k, kTileStep);
  Tile tile{even_part(problem.m, std::min(64, unit.m * (unit.k > 1 ? 2 : 16)), step)};
  const int units_m = ceil_div(tile.m, unit.m);
  const int widest = workers / units_m * unit.n / step * step;
  tile.n = even_part(problem.n, std::clamp(width, unit.n, widest), step);

  const int room = kStagedBytes / kStreamingStages;
  const int round = round_up(workers / (units_m * ceil_div(tile.n, unit.n)) * unit.k, step);
  const int most = room / ((tile.m + tile.n) * size_of(problem.dtype()));
  tile.k = std::min<int64_t>(most / step * step, round_up(problem.k, step));
  while (tile.k > 0) {
    if (tile.k > round && tile.k < problem.k) tile.k -= tile.k % round;
    if (staging_of(plan, problem, tile).bytes() <= room) return tile;
    tile.k -= step;
  }
  return std::nullopt;
}

void add_if_new(std::vector<Tile>& tiles, const Tile& tile) {
  const auto differs = [&](const Tile& other) { return other != tile; };
  if (std::all_of(tiles.begin(), tiles.end(), differs)) tiles.push_back(tile);
}

}  // namespace

bool operator!=(const Tile& left, const Tile& right) {
  const auto fields = [](const Tile& t) { return std::tie(t.m, t.n, t.k, t.matrices); };
  return fields(left) != fields(right);
}

std::vector<Tile> tile_choices(const Plan& plan, const Problem& problem, const Device& device) {
  std::vector<Tile> tiles;
  switch (plan.kernel->kind) {
    case Kind::direct:
      return {direct_tile(problem, device)};
    case Kind::packed:
      // Small blocks overlap each other better, so only one whole matrix is worth all the room.
      if (const Tile tile = packed_tile(plan, problem, device, kStagedBytes);
          tile.matrices == 1 && tile.m == problem.m && tile.n == problem.n) {
        tiles.push_back(tile);
      }
      for (const int room : {kStagedBytes / 2, kStagedBytes / 4}) {
        add_if_new(tiles, packed_tile(plan, problem, device, room));
      }
      // Whole rows join into one run, which spares each its two unaligned ends.
      if (problem.d.col_stride == 1 && !strides_aligned(problem.d, kVectorBytes)) {
        for (const int room : {kStagedBytes, kStagedBytes / 2}) {
          const Tile tile = packed_tile(plan, problem, device, room, true);
          if (tile.n == problem.n && tile.m < problem.m) add_if_new(tiles, tile);
        }
      }
      return tiles;
    case Kind::streaming:
      for (const int width : {16, 64, 128}) {
        if (const auto tile = streaming_tile(plan, problem, width)) add_if_new(tiles, *tile);
      }
      return tiles;
    default:
      return {plan.kernel->tile};
  }
}

std::vector<Cluster> cluster_choices(const Kernel& kernel, const Problem& problem,
                                     const Device& device) {
  if (!kernel.uses_tma()) return {{}};
  const int64_t down = ceil_div(problem.m, kernel.tile.m),
                across = ceil_div(problem.n, kernel.tile.n);
  // Small tiles are bound by L2. It merges the requests for the larger operand better than a pair
  // multicasts them, once several neighbours read it.
  const auto wastes_merging = [&](int m, int n) {
    const Tile& tile = kernel.tile;
    return m * n == 2 && tile.m * tile.n < 128 * 128 && std::min(down, across) >= 4 &&
           (m > n ? tile.n > tile.m : tile.m > tile.n);
  };
  // A TF32 a that goes through registers comes in many small boxes, which are slow to multicast.
  const int widest =
      kernel.dtype == DType::f32 && kernel.layout_a == Layout::col ? 1 : kMaxClusterSide;
  std::vector<Cluster> clusters;
  for (int m = 1; m <= kMaxClusterSide && m / 2 < down; m *= 2) {
    for (int n = 1; n <= widest && n / 2 < across; n *= 2) {
      if (m * n <= kMaxClusterSize && !wastes_merging(m, n) && device.resident_clusters(m * n) > 0)
        clusters.push_back({m, n});
    }
  }
  return clusters;
}

Staging staging_of(const Plan& plan, const Problem& problem, const Tile& tile) {
  const auto& [m, n, k] = std::tie(problem.m, problem.n, problem.k);
  const int depth = std::min<int64_t>(tile.k, k);
  Staging staging{smem_layout_of(plan.a.matrix, m, k, tile.matrices, tile.m, depth),
                  smem_layout_of(plan.b.matrix, k, n, tile.matrices, depth, tile.n)};
  if (plan.kernel->kind == Kind::packed && major_order(problem.d, m, n)) {
    staging.d = smem_layout_of(problem.d, m, n, tile.matrices, tile.m, tile.n);
  }
  return staging;
}

// The tiles that run together read least from DRAM when they form a square.
//
// wgmma kernels are also bound by L2. Hopper merges the requests of neighbouring blocks for the
// same lines unless they are multicast, which is worth a fifth of a 128 x 128 kernel's time. So
// long runs of consecutive clusters share the operand that is not multicast, or else the larger
// one.
void choose_tile_order(Plan& plan, const Problem& problem, const Device& device) {
  const Kernel& kernel = *plan.kernel;
  const Tile& tile = plan.tile;
  bool along_m = problem.m >= problem.n;
  if (kernel.uses_tma() && tile.m != tile.n) along_m = tile.m > tile.n;
  if (plan.cluster.size() > 1) along_m = plan.cluster.m >= plan.cluster.n;

  const double breadth = along_m ? problem.n : problem.m;
  const double step = along_m ? tile.n * plan.cluster.n : tile.m * plan.cluster.m;
  double width = std::sqrt(double(device.sm_count) * kernel.blocks_per_sm * tile.m * tile.n);
  if (kernel.uses_tma()) {
    const double run = tile.m * tile.n <= 128 * 128 ? 32 : tile.m * tile.n < 128 * 256 ? 16 : 8;
    const double cached = device.operand_cache_bytes() / (problem.k * size_of(problem.dtype()));
    width = std::max({width, run * step, cached});
  }
  plan.raster = along_m ? Raster::along_m : Raster::along_n;
  plan.swizzle = std::ceil(std::ceil(breadth / step) / std::max(1.0, std::round(breadth / width)));
}

}  // namespace cutlass_ops
