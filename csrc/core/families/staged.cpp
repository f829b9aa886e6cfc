// The packed and streaming kernels, which choose a tile at run time and stage it at any alignment.
// The kernel's own tile is a unit: what a thread computes or, on tensor cores, a warp.
#include <tuple>
#include <utility>

#include "core/families/family.h"
#include "core/smem_layout.h"

namespace cutlass_ops::families {
namespace {

using namespace cost;

// A step that keeps tiles of every dtype on 16-byte boundaries.
constexpr int kTileStep = 8;
// Keeps the count of a tile's units within the range of SmallDivisor.
constexpr int kMostPackedElements = 1 << 24;

Staging staging_of(const Plan& plan, const Problem& problem, const Tile& tile, bool stages_d) {
  const auto& [m, n, k] = std::tie(problem.m, problem.n, problem.k);
  const int tile_k = std::min<int64_t>(tile.k, k);
  Staging staging{smem_layout_of(plan.a.matrix, m, k, tile.matrices, tile.m, tile_k),
                  smem_layout_of(plan.b.matrix, k, n, tile.matrices, tile_k, tile.n)};
  if (stages_d && major_order(problem.d, m, n)) {
    staging.d = smem_layout_of(problem.d, m, n, tile.matrices, tile.m, tile.n);
  }
  return staging;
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
  const auto bytes = [&](const Tile& tile) {
    return staging_of(plan, problem, tile, true).bytes();
  };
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

// With as much of K as a stage has room for, or nothing if not even one step of K fits.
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
    if (staging_of(plan, problem, tile, false).bytes() <= room) return tile;
    tile.k -= step;
  }
  return std::nullopt;
}

// How many turns the busiest bank takes when a warp reads 8 rows of a, or columns of b, at 4 places
// of K.
int bank_turns(const SmemLayout& layout, bool along_k, int size) {
  constexpr int kBanks = 32, kWordBytes = 4;
  const int row_step = along_k ? layout.row_pitch : size,
            k_step = along_k ? size : layout.row_pitch;
  int turns[kBanks] = {}, last_word[kBanks] = {};
  for (int lane = 0; lane < kWarp; ++lane) {
    const int word = 1 + (lane / 4 * row_step + lane % 4 * 2 * k_step) / kWordBytes;
    turns[word % kBanks] += std::exchange(last_word[word % kBanks], word) != word;
  }
  return *std::max_element(turns, turns + kBanks);
}

double tensor_read_cost(const Staging& staging, int size) {
  const int of_a = bank_turns(staging.a, !staging.a.by_column, size);
  const int of_b = bank_turns(staging.b, staging.b.by_column, size);
  return 0.5 * (1 + kAddedByConflict * ((of_a + of_b) / 2.0 - 1));
}

class Staged : public Family {
 protected:
  explicit Staged(bool packed) : packed(packed) {}

 private:
  bool takes_triangles() const override { return false; }
  bool uses_tensor_cores(const Kernel& kernel) const override { return kernel.tile.k > 1; }
  int whole_k_rank(const Kernel& kernel, const Device& device) const override {
    return uses_tensor_cores(kernel) ? Family::whole_k_rank(kernel, device) : 0;
  }

  void arrange(Plan& plan, const Problem& problem, const Device& device) const override {
    plan.staging = staging_of(plan, problem, plan.tile, packed);
    Family::arrange(plan, problem, device);
  }

  double peak_rate(const Kernel& kernel, const Device& device) const override {
    return uses_tensor_cores(kernel) ? device.f16_mma_rate : Family::peak_rate(kernel, device);
  }

  // Counts the instructions of a block: copies, the steps of each unit, and its sums.
  Times times(const Work& w) const override {
    const Tile& unit = w.kernel.tile;
    const Staging& staging = w.plan.staging;
    const bool tensor = uses_tensor_cores(w.kernel);
    const double lanes = lanes_per_unit(unit),
                 threads = packed ? kPackedThreads : kStreamingThreads;
    const double units = w.tile.matrices * std::ceil(w.rows / unit.m) * std::ceil(w.cols / unit.n);
    const double groups = packed ? 1 : std::floor(threads / lanes / units);
    const double busy_warps = std::ceil(units * groups * lanes / kWarp);
    const double unit_steps = w.steps * std::ceil(w.step_k / unit.k / groups);
    const double reads = (unit.m + unit.n) *
                         (tensor ? tensor_read_cost(staging, w.size) : std::max(1.0, w.size / 4));
    const double sums = unit.m * unit.n / lanes *
                        (1 + kAddedByPackedC * (packed && w.has_c) +
                         kAddedByOddRows * (packed && tensor && !strides_aligned(w.out, 4)));
    const double each_unit = kUnitCycles + kAccessCycles * (unit_steps * reads + sums);
    const double math =
        busy_warps * unit_steps * unit.m * unit.n * unit.k * (kWarp / lanes) / w.rate;

    double vectors = 0, runs = 0;
    for (const SmemLayout* layout : {&staging.a, &staging.b, &staging.d}) {
      vectors += w.steps * layout->runs * layout->vectors_per_run;
      runs += w.steps * layout->runs;
    }
    const bool splits_vectors =
        staging.d.runs > 1 && !staging.d.rows_join && !strides_aligned(w.out, kVectorBytes);
    const double ends = splits_vectors * kVectorsToEndUnalignedRun * staging.d.runs;
    const double copies = kCopyCycles * (vectors + kVectorsToStartRun * runs + ends) / kWarp;
    const double warps = threads / kWarp, setup = warps * kSetupCycles;
    // A streaming block works out its addresses once, which lengthens its setup and shortens
    // copies.
    const double shared =
        packed ? setup + copies
               : 2 * setup + copies / 2 + kFinishCycles * w.rows * w.cols / kWarp * (1 + w.has_c);

    const int bytes = packed ? staging.bytes() + 1024 : kStagedBytes;
    const double resident = std::clamp(w.device.shared_bytes / bytes, 1, w.kernel.blocks_per_sm);
    Times times = w.times_of(
        {math, shared + busy_warps * each_unit,
         shared / warps + std::ceil(units * lanes / threads) * each_unit,
         packed ? kPackedTrips : 2 + w.steps / (kStreamingStages - 1), vectors * kVectorBytes,
         resident, packed ? std::max(1.0, w.turns / resident) : std::ceil(w.turns / resident)});
    if (packed) times.dram *= kPackedDramCost + kAddedByPackedUnalignedResult * splits_vectors;
    return times;
  }

  const bool packed;
};

struct Packed : Staged {
  Packed() : Staged(true) {}

  int64_t most_k() const override { return kMaxUnpipelinedK; }

  std::vector<Tile> tiles(const Plan& plan, const Problem& problem, const Device& device,
                          bool) const override {
    std::vector<Tile> tiles;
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
  }
};

struct Streaming : Staged {
  Streaming() : Staged(false) {}

  bool divides_k(const Kernel&) const override { return true; }

  std::vector<Tile> tiles(const Plan& plan, const Problem& problem, const Device&,
                          bool) const override {
    std::vector<Tile> tiles;
    for (const int width : {16, 64, 128}) {
      if (const auto tile = streaming_tile(plan, problem, width)) add_if_new(tiles, *tile);
    }
    return tiles;
  }
};

}  // namespace

const Family& packed() { return instance<Packed>(); }
const Family& streaming() { return instance<Streaming>(); }

}  // namespace cutlass_ops::families
