// What some calls read and write besides a, b, c and d.
#pragma once

#include <cstdint>

namespace cutlass_ops {

// The cross-entropy of each row's logits, z = scale * (sum + c), or cap * tanh(z / cap). The
// gradient of a row's sums is its factor times its row of d. Both c and d are padded to whole
// vectors. Each pointer is to one value for each row.
struct Softmax {
  const int64_t* targets = nullptr;  // each a column of d
  const float* target_sums = nullptr;
  const float* row_grads = nullptr;  // of the losses. If given, d itself becomes the gradient
  float *losses = nullptr, *factors = nullptr;
  float scale = 1, cap = 0;
  float smoothing = 0, z_loss = 0;  // the losses leave smoothing out, and a cap excludes it
  bool wants_gradient = false;
};

// Value i along M of a, or along N of b, has the scale at (i >> shift) * stride + block * k_stride
// in each block of K.
struct Scales {
  const float* data = nullptr;
  int64_t stride = 0, k_stride = 0;
  int shift = 0;
};

struct Extras {
  const void* paired = nullptr;  // laid out like b for `gate`, and like c for `backpropagate_gate`
  void* outputs[2] = {};         // laid out like d
  Softmax softmax;
  const int32_t* offsets = nullptr;    // where each group ends
  const int32_t* rows_of_a = nullptr;  // for each row of d, if they are gathered
  Scales a_scales, b_scales;
  bool fast_sums = false;
};

}  // namespace cutlass_ops
