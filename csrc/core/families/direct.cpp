// The kernel that gives each element of the result a thread or a few lanes. Its tile is one
// element, and the tile's K is the number of lanes.
#include "core/families/family.h"

namespace cutlass_ops::families {
namespace {

using namespace cost;

class Direct : public Family {
  int64_t most_extent() const override { return kMaxExtent; }
  bool takes_triangles() const override { return false; }
  int whole_k_rank(const Kernel&, const Device&) const override { return 1; }
  int tiles_per_block(const Tile& tile) const override { return kDirectThreads / tile.k; }
  int tiles_per_sm(const Plan& plan) const override { return 1024 / plan.tile.k; }

  // Lanes share an element until each has one round of loads left, or the GPU is full. Dot
  // products share no loads, so only their own lanes can use up a cache line.
  std::vector<Tile> tiles(const Plan&, const Problem& problem, const Device& device,
                          bool whole_k) const override {
    const double elements = double(problem.batch) * problem.m * problem.n;
    const bool are_dots =
        problem.m * problem.n == 1 && problem.a.col_stride == 1 && problem.b.row_stride == 1;
    int lanes = 1;
    while (!whole_k && lanes < 32 && lanes * 8 < problem.k &&
           (elements * lanes < device.sm_count * 1024 || are_dots)) {
      lanes *= 2;
    }
    return {{1, 1, lanes}};
  }

  // A warp's load or store takes a cycle for each cache line that it touches.
  Times times(const Work& w) const override {
    constexpr double kResidentWarps = 48;
    const double lanes = w.tile.k, across = std::min<double>(kWarp / lanes, w.problem.n),
                 down = kWarp / lanes / across;
    const auto cache_lines = [&](double count, int64_t stride) {
      return 1 + (count - 1) * std::min(1.0, stride * w.size / kCacheLineBytes);
    };
    const Matrix &a = w.plan.a.matrix, &b = w.plan.b.matrix;
    const double touched = cache_lines(down, a.row_stride) * cache_lines(lanes, a.col_stride) +
                           cache_lines(across, b.col_stride) * cache_lines(lanes, b.row_stride);
    const double loads = std::ceil(w.plan.slice_k / lanes);
    const double warps = w.tiles * lanes / kWarp / w.device.sm_count;
    const double busy = warps * (kDirectSetupCycles + cache_lines(across, w.out.col_stride) +
                                 loads * slowest(touched, kWarp / w.rate, kDirectLoadCycles));
    const double waiting = std::max(1.0, warps / kResidentWarps) *
                           (std::ceil(loads / kDirectLoadsInFlight) * 2 * kLatencyCycles +
                            std::log2(lanes) * kShuffleCycles);
    return {kDirectFullStart * std::min(1.0, warps / 2), busy * w.cycle, waiting * w.cycle,
            w.dram()};
  }
};

}  // namespace

const Family& direct() { return instance<Direct>(); }

}  // namespace cutlass_ops::families
