// The vocabulary that selection and the kernels share.
#pragma once

#include <cstdint>

#include "core/dtypes.h"

namespace cutlass_ops {

// `either` needs contiguous rows or contiguous columns; `any` takes any strides.
enum class Layout { row, col, either, any };

enum class Grouped { no, in_m, in_k };

// The sums that a call asks for: those of `batch` products of m x k by k x n. If they are grouped,
// offsets on the device give each its own part of M or of K, and they share what lies along it.
struct Domain {
  int64_t batch = 1, m = 0, n = 0, k = 0;
  Grouped grouped = Grouped::no;

  constexpr bool is_grouped() const { return grouped != Grouped::no; }
};

constexpr int kMaxSegments = 3;

// Operands in several tensors. Along N the product is a @ [b0, b1, ...], and along K it is
// a0 @ b0 + a1 @ b1 + ... A low-rank term, as an adapter's, is one more along K, across all of N.
struct Segments {
  enum Axis { n, k };
  Axis axis = n;
  int count = 1;
  int64_t extents[kMaxSegments] = {};  // if there are several
  int64_t low_rank = 0;                // that term's K

  constexpr bool along(Axis own) const { return count > 1 && axis == own; }
};

// The side of a block of 8-bit values that share a scale, and how much of K FP8 sums at a time.
constexpr int kScaleBlock = 128;
// Whether tiles of this width have a main loop for columns that share their block's scale.
constexpr bool fills_blocks(int width) { return width % (kScaleBlock / 2) == 0; }

// The part of a problem that one block takes.
struct Tile {
  int m = 1, n = 1, k = 1;
  int matrices = 1;

  constexpr bool operator==(const Tile& other) const {
    return m == other.m && n == other.n && k == other.k && matrices == other.matrices;
  }
};

// Blocks along M and N that run side by side and share their loads. Sides are powers of two.
struct Cluster {
  int m = 1, n = 1;

  constexpr int size() const { return m * n; }
};

constexpr int kMaxClusterSide = 4, kMaxClusterSize = 8;
constexpr int kMaxStages = 16;

// The widest global memory access, and the alignment that TMA asks of pointers and strides.
constexpr int kVectorBytes = 16;
constexpr int kCacheLineBytes = 128;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace cutlass_ops
