// What selection and the direct, packed and streaming kernels must agree on.
#pragma once

#include "core/types.h"

namespace cutlass_ops {

constexpr int kStagedBytes = 48 << 10;  // of shared memory, which every GPU grants
constexpr int kDirectThreads = 128;
constexpr int kDirectLoadsInFlight = 8;
constexpr int kPackedThreads = 128;
constexpr int kStreamingThreads = 256;
constexpr int kStreamingStages = 3;

// A unit is the part of a tile that one thread computes or, on tensor cores, one warp.
constexpr int lanes_per_unit(const Tile& unit) { return unit.k > 1 ? 32 : 1; }

// How some matrices lie in shared memory. Each byte keeps its address modulo 16, so whole vectors
// move however the matrices are aligned. Rows are those of the storage, and so columns if
// `by_column`; a run is a row, or several that join without a gap.
struct SmemLayout {
  bool by_column = false, rows_join = false, matrices_join = false;
  int row_pitch = 0, matrix_pitch = 0;  // in bytes
  int runs = 0, runs_per_matrix = 1, vectors_per_run = 1;
  int bytes = 0;
};

struct Staging {
  SmemLayout a, b, d;  // d has no bytes where it is not staged

  int bytes() const { return a.bytes + b.bytes + d.bytes; }
};

}  // namespace cutlass_ops
