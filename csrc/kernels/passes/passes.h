// The kernels that run before and after a product. They work on every GPU and are not on the menu.
#pragma once

#include "kernels/common/launch.h"

namespace cutlass_ops {

// Copies `source` to a row-major `target` with aligned rows, and fills the padding with zeros.
struct RepackJob {
  View source, target;
  int64_t batch = 0, rows = 0, cols = 0;
  int64_t padded_rows = 0;
};

// One launch for both operands. A job with no batch is skipped.
cudaError_t repack(const RepackJob (&jobs)[2], int device, cudaStream_t stream);

// For 8-bit groups in K, into the launch's scratch. See core/group_limits.h.
cudaError_t copy_edges(const Launch& launch);

// Sums the slices of `partials` in a fixed order into `launch.out`. No slices give beta * c.
cudaError_t reduce(const Launch& launch, const View& partials);

// The same for the rows of a float32 matrix, in an order that does not depend on their length.
cudaError_t add_up_rows(const View& partials, int rows, int64_t cols, float* sums, int device,
                        cudaStream_t stream);

// Makes all of `launch.out` from one triangle of the slices of `partials`. With no partials, it
// copies that triangle of the result over the other.
cudaError_t mirror(const Launch& launch, const View& partials);

// Each row of a contiguous 16-bit target is a sum of `terms` rows of the source, each times its
// factor, in their order. The source is contiguous and aligned, and may be float32.
struct RowSums {
  static constexpr int kRun = 8;  // of which a row has a whole number
  View source, target;
  const float* factors;   // without, each is 1
  const int32_t* places;  // the row of each term, or negative to skip it. Without, a row is its own
  int64_t rows, cols;
  int terms;
};

cudaError_t sum_rows(const RowSums& job, int device, cudaStream_t stream);

// The gradient of a row's logits is its bfloat16 terms times its factor and its loss's gradient.
// Terms may be as large as 2^48, so the product of the other two can underflow where the gradient
// does not. In such a row, the factor's power of two moves into the terms.
struct TermBalance {
  View terms;  // with rows of whole aligned vectors
  int64_t rows, cols;
  const float *factors, *row_grads;
  float* products;  // what then multiplies each row. If null, the terms are put back as they were
};

cudaError_t balance_terms(const TermBalance& job, int device, cudaStream_t stream);

// Copies contiguous rows, with zeros for those whose target is ignored.
struct IgnoredRows {
  const uint16_t* rows;
  uint16_t* copy;
  int64_t count, row_halves;
  const int64_t* targets;
  int64_t target_stride, ignore_index;
};

cudaError_t clear_ignored(const IgnoredRows& job, int device, cudaStream_t stream);

// After the epilogue `exp`: merges each row's sums in a fixed order, into the cross-entropy of its
// logits. The gradient of a row's accumulators is then its factor times its row of terms.
struct Softmax {
  View terms, shifts, sums;
  int m, n, tile_n;
  const int64_t* targets;
  const float* target_accumulators;
  const float* row_grads;  // of the losses. If given, the terms themselves become the gradient
  float *losses, *factors;
  float scale, cap;
  float smoothing, z_loss;  // the losses leave smoothing out, and a cap excludes it
  bool wants_gradient;
  const int32_t* bound;  // a row past it gets only a factor, of 0
  // After `exp_statistics`. Those of each row follow its loss, m apart: its entropy, 1 if its
  // target comes first, the logarithm of its total, and its mean logit.
  View rivals, moments, totals;
};

cudaError_t finish_softmax(const Softmax& job, int device, cudaStream_t stream);

}  // namespace cutlass_ops
