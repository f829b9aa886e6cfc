// The passes that make 8-bit values and their scales.
#pragma once

#include "kernels/common/launch.h"

namespace cutlass_ops {

// What shares a scale: 128 values of a row, or a square. Marked strips have the scale of their
// square, unless one of them is 1024 times smaller than that. See Scaling::marked.
enum class Blocks { strips, squares, marked };

// An 8-bit matrix with contiguous rows, and its scales.
struct Quantized {
  void* data = nullptr;
  int64_t pitch = 0;
  float* scales = nullptr;
  int64_t scale_row_stride = 0, scale_col_stride = 0;
  Blocks blocks = Blocks::strips;
};

// Of sources with aligned rows, and a multiple of kStep columns. Transposed results are padded to
// that with zeros.
struct QuantizeJob {
  static constexpr int kStep = 16;
  // Of two sources, the values are what a gate makes of them. With the gradient of that as a third,
  // they are the gradients of the two.
  View sources[3];
  Activation activation;
  DType dtype;  // with a gate, picks, factors or a gain, it must be e4m3
  int64_t rows, cols;
  Quantized results[2][2];  // for each of the gate's: as it is, and transposed
  // A single source may have these. Row i is then its row picks[i], or zeros if that is negative,
  // times factors[i] and each column's `gain_offset + gain`, and is rounded to the source's dtype.
  const int32_t* picks;
  const float* factors;
  View gain;
  float gain_offset;
  const float* given_scales;  // in place of any that would be found
  int64_t rows_per_given_scale;
  bool in_rows;  // whether the one result has a scale for each whole row instead. All is contiguous
};

cudaError_t quantize(const QuantizeJob& job, int device, cudaStream_t stream);
// Its part for a job `in_rows`.
cudaError_t quantize_by_rows(const QuantizeJob& job, int device, cudaStream_t stream);

}  // namespace cutlass_ops
