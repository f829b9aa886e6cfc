// The passes of low-rank adapters: products with a short side, which run at the memory's rate.
//
// The large matrices are 16-bit, with contiguous rows of whole aligned vectors. All sums are
// float32, in a fixed order. A row's projection does not depend on the number of rows.
#pragma once

#include "core/block_limits.h"
#include "kernels/common/launch.h"

namespace cutlass_ops {

// One block of a sweep takes so many columns.
constexpr int kSweptColumns = 512;

// As core/dropout.h draws it. With a threshold of 0 it keeps all.
struct Dropout {
  uint32_t threshold = 0, mask = 0;
};

// What one adapter takes from one read of x, after its dropout. Both are left as partial sums.
struct SweepPart {
  View x;
  int cols = 0, rank = 0;
  Dropout dropout;
  // x @ factor.T, as (blocks of columns, rows, padded rank). The factor may lie in any way,
  // and is float32 or of x's dtype. The padding holds anything.
  View factor;
  float* projection = nullptr;
  // thin.T @ x, as (blocks of rows, padded rank, cols). With a projection it is transposed, as B's
  // gradient is. `thin` has the padded rank.
  View thin;
  float* gradient = nullptr;
};

// All its parts have a projection, or a gradient, or both.
struct Sweep {
  SweepPart parts[kMaxSegments];
  int count = 0, rows = 0, rows_of_block = 0;
  const int64_t* seed = nullptr;  // if any part has dropout, which one with both results has not

  // Sets `rows_of_block`, so that the blocks fill whole waves.
  void divide_rows(int sm_count);
};

cudaError_t sweep(const Sweep& job, int device, cudaStream_t stream);

// d = the sum over the adapters of dropout(thin @ factors), each with its own part of the rank.
// Each term is rounded.
struct Expansion {
  struct Part {
    int first = 0, end = 0;  // multiples of kRankStep
    Dropout dropout;
  };

  View thin, factors, d;
  int rows = 0, cols = 0, count = 0;
  const int64_t* seed = nullptr;
  Part parts[kMaxSegments];
};

cudaError_t expand(const Expansion& job, int device, cudaStream_t stream);

// d = x where the mask keeps it, and else 0. This one takes any strides, and float32 too.
cudaError_t drop(const View& x, const View& d, int rows, int cols, const int64_t* seed,
                 const Dropout& dropout, int device, cudaStream_t stream);

// Fills `to`, whose rows are contiguous, with zeros around `scale` times the sum of the `count`
// matrices of `from`. It casts, places and adds up the adapters' small matrices.
struct Placement {
  View to;
  int rows = 0, cols = 0;
  View from;
  int count = 0, first_row = 0, first_col = 0, from_rows = 0, from_cols = 0;
  float scale = 1;
};

constexpr int kMaxPlacements = 3 * kMaxSegments + 1;

cudaError_t place(const Placement* jobs, int count, int device, cudaStream_t stream);

}  // namespace cutlass_ops
