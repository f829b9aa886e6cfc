// How a kernel divides and orders its work: the part of a plan that kernels see.
#pragma once

#include "core/bound.h"
#include "core/staging.h"

namespace cutlass_ops {

// Tiles are visited in bands that are `swizzle` tiles wide; this is the direction of a band.
enum class Raster { along_m, along_n };

// The K steps of the last `tiles` clusters of tiles are cut into even `shares`, each for a cluster.
struct StreamK {
  static constexpr int kWarps = 8;  // that hold a block's sums, each with a flag
  int tiles = 0, shares = 0;

  constexpr int flag_bytes(int cluster_size) const {
    return round_up(shares * cluster_size * kWarps * sizeof(uint32_t), 128);
  }
};

struct Schedule {
  Tile tile;
  Cluster cluster;
  int sm_count = 0, resident_clusters = 0;
  // Slice s of matrix i covers slice_k values of K and goes to matrix i * slices + s of the output.
  int slices = 1;
  int64_t slice_k = 0;
  bool joined = false;  // whether the slices of a tile form a cluster instead, which adds them up
  StreamK stream_k;
  Bounded bounded = Bounded::no;  // in M, the device chooses how many of the slices to take
  int stages = 0;                 // of the Hopper kernel
  bool borrows_staging = false;   // whether they also fill the memory that later stages the result
  bool alternates_k = false;      // whether every other wave sums K backward
  Staging staging;
  Raster raster = Raster::along_n;
  int swizzle = 1;
  bool triangular = false;      // whether only the tiles of a Triangle are computed
  bool mirrors_tiles = false;   // whether each is also stored across the diagonal
  bool streams_result = false;  // whether L2 is to drop the result before anything else

  constexpr int stored_slices() const { return joined ? 1 : slices; }
  constexpr int blocks_per_cluster() const { return cluster.size() * (joined ? slices : 1); }
};

}  // namespace cutlass_ops
