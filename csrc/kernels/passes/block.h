// The passes between a transformer block's products: norms, residual adds and RoPE.
//
// Their tensors are float32 or of one 16-bit dtype, in any mix, and each row starts on 16 bytes.
// The arithmetic is float32. A row's bits do not depend on the number of rows.
#pragma once

#include "core/block_limits.h"
#include "kernels/common/launch.h"

namespace cutlass_ops {

// Whether this build has them for the current GPU.
bool has_block_passes();

// A gain's gradient leaves a pass as float32 rows of partial sums, one for each block of threads.
// This adds them up in a fixed order.
struct PartialSums {
  float* partials = nullptr;
  int rows = 0;
  View sums;  // a job with no data is skipped
};

cudaError_t add_partial_sums(const PartialSums (&jobs)[kMaxSegments], int cols, int device,
                             cudaStream_t stream);

// norm(x) = (x - mean) * rsqrt(variance + eps) * (offset + gain), where the mean is 0 unless it
// centers. A view with no data is absent.
struct NormJob {
  int64_t rows;
  int cols;
  View gain;
  float eps, offset;
  bool centers;
};

// stream = residual + scale * x, and y = norm(stream). With no stream, y = norm(x) + residual.
struct NormForward : NormJob {
  View x, residual, stream, y;
  float scale;
  float* factors;  // if given, it stores each row's rsqrt here, and no y
};

// dx is the gradient through the norm of x, plus dstream. dbranch is scale * dx.
struct NormBackward : NormJob {
  View x, dy, dstream, dx, dbranch;
  float scale;
  float* partials;  // of the gain's gradient, if that is wanted
};

cudaError_t normalize(const NormForward& job, int device, cudaStream_t stream);
cudaError_t normalize(const NormBackward& job, int device, cudaStream_t stream);
int partial_rows(const NormBackward& job);

// Of a tensor of shape (outer, inner, heads, width), where the first two axes are the tokens'.
struct HeadsView {
  void* data = nullptr;
  int64_t outer_stride, inner_stride, head_stride;
  DType dtype = DType::f32;
};

// The heads of q, of k or of v: an RMS norm of each and then RoPE, one of those, or a copy.
struct HeadsPart {
  int heads = 0;
  bool normalizes, rotates;
  HeadsView from, to;  // backward, the gradients of the result and of x
  HeadsView x;         // backward, if it normalizes
  View gain;
  float* partials;  // of the gain's gradient, if that is wanted
};

// RoPE turns pairs of the first `rotary_width` columns: neighbours if they are interleaved, and
// else one from each half. The tables have a value for each of those columns, or for each pair.
struct HeadsJob {
  HeadsPart parts[kMaxSegments];
  int outer, inner, width, rotary_width;
  HeadsView cos, sin;
  bool is_interleaved, has_tables_of_pairs, is_backward;
  float eps, offset;
};

cudaError_t prepare_heads(const HeadsJob& job, int device, cudaStream_t stream);
int partial_rows(const HeadsJob& job, const HeadsPart& part);

}  // namespace cutlass_ops
