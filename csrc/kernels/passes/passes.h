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

// Sums the slices of `partials` in a fixed order into `launch.out`. No slices give beta * c.
cudaError_t reduce(const Launch& launch, const View& partials);

// target = source * factor, for contiguous and aligned 16-bit elements. The source may be float32.
struct ScaleJob {
  static constexpr int kRun = 8;  // of which each factor has a whole number
  View source, target;
  const float* factors;
  int64_t elements, elements_per_factor;
};

cudaError_t scale_rows(const ScaleJob& job, int device, cudaStream_t stream);

// After `exponentiate`: merges each row's sums in a fixed order, into its loss and its gradient.
cudaError_t finish_softmax(const Launch& launch);

}  // namespace cutlass_ops
