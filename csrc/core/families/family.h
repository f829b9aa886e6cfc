// What selection asks of a family of kernels: what it can run, its tilings and its cost. The
// defaults suit a kernel with one fixed tile for each block.
#pragma once

#include <vector>

#include "core/work.h"

namespace cutlass_ops {

// CUTLASS rounds extents up to whole tiles in int32, and a persistent block steps past the end.
constexpr int64_t kMaxTiledExtent = kMaxExtent - (1 << 16);
constexpr int64_t kMaxUnpipelinedK = 256;

class Family {
 public:
  // What it can run. The most extent also limits the count of tiles.
  virtual bool serves(const Kernel& kernel, Grouped grouped) const {
    const bool serves_both = size_of(kernel.dtype) == 1 && kernel.grouped != Grouped::no;
    return grouped == Grouped::no || grouped == kernel.grouped || serves_both;
  }
  // Whether it can take the tiles of a triangle alone.
  virtual bool takes_triangles() const { return true; }
  // Whether it can also store each of them across the diagonal.
  virtual bool can_mirror_tiles(const Problem&) const { return false; }
  // Whether a plan for a product with no c can add to its result as it stores it.
  virtual bool can_add_in_place(const Plan&, const Problem&) const { return false; }
  virtual bool runs_unforced(const Problem&) const { return true; }
  virtual int64_t most_extent() const { return kMaxTiledExtent; }
  virtual int64_t most_k() const { return kMaxExtent; }
  // Of aligned, contiguous rows of `cols` elements.
  virtual bool can_load(const Kernel&, const Matrix&, int64_t /*cols*/) const { return true; }
  // Operands are padded with zeros to such a K. `whole_k` is that of a Request.
  virtual int k_multiple(const Kernel&, bool /*whole_k*/) const { return 1; }
  // Whether such kernels exist for every memory order, so that no operand needs transposing.
  virtual bool reads_each_order(const Kernel&) const { return true; }
  // Whether it writes columns as fast as rows.
  virtual bool stores_columns() const { return false; }

  // How it sums.
  virtual bool uses_tensor_cores(const Kernel&) const { return false; }
  // Whether several warps or blocks may share a sum even when K is in one slice.
  virtual bool divides_k(const Kernel& kernel) const { return kernel.warp.k < kernel.tile.k; }
  // Kernels of one rank give the same bits with K whole, and the highest that can run is taken.
  virtual int whole_k_rank(const Kernel& kernel, const Device&) const;

  // Its tilings. The first cluster is one block.
  virtual std::vector<Tile> tiles(const Plan& sourced, const Problem&, const Device&,
                                  bool /*whole_k*/) const {
    return {sourced.kernel->tile};
  }
  virtual int most_cluster_side() const { return 1; }
  virtual std::vector<Cluster> clusters(const Tile&, const Problem&, const Device&) const {
    return {{}};
  }
  // Sets what follows from the tile and the cluster.
  virtual void arrange(Plan& plan, const Problem& problem, const Device& device) const;
  // How many times over the slices of a split may fill the GPU.
  virtual int most_split_waves(const Kernel&) const { return 4; }
  // Appends the ways to divide the K of `whole`: into `slices` or, if that is 0, any worth a look.
  virtual void add_splits(const Plan& whole, const Problem& problem, const Device&, int64_t slices,
                          std::vector<Plan>& plans) const;
  // Sets what follows from the whole plan. `any_order` lets tiles sum K in different orders.
  virtual void finish(Plan&, const Problem&, const Device&, bool /*any_order*/) const {}
  virtual int tiles_per_block(const Tile&) const { return 1; }
  virtual int tiles_per_sm(const Plan& plan) const { return plan.kernel->blocks_per_sm; }

  // Its cost. The rate is in multiply-adds per SM and cycle.
  virtual double peak_rate(const Kernel& kernel, const Device& device) const;
  // The fewest bytes that a load from one row is charged for.
  virtual int least_load_bytes() const { return kCacheLineBytes; }
  // On average, of the rows past a group's end that its last tile would otherwise multiply.
  virtual int spared_rows(const Tile&) const { return 0; }
  virtual cost::Times times(const cost::Work& work) const = 0;

  bool fits_grid(const Plan& plan, const Problem& problem) const {
    return most_extent() == kMaxExtent || tile_count(plan, problem) <= most_extent() / plan.slices;
  }

 protected:
  // The tiles that run together read least from DRAM when they form a square, so a band is at least
  // that wide, or `least_width` elements.
  static void set_bands(Plan& plan, const Problem& problem, const Device& device, bool along_m,
                        double least_width = 0);
};

inline void add_if_new(std::vector<Tile>& tiles, const Tile& tile) {
  if (std::find(tiles.begin(), tiles.end(), tile) == tiles.end()) tiles.push_back(tile);
}

// Each kind in the menu has a function of its name in `families`, which returns one of these.
template <class Own>
const Family& instance() {
  static const Own family{};
  return family;
}

}  // namespace cutlass_ops
