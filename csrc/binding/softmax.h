// linear_cross_entropy's first product. Its Python op has checked and laid out the tensors.
#pragma once

#include "binding/arguments.h"

namespace cutlass_ops {

// As in Softmax.
struct SoftmaxCall {
  Tensor targets, target_sums;
  OptionalTensor row_grads;
  float scale, cap, smoothing, z_loss;
  bool wants_gradient;
};

// Gives each row's loss and factor, or nothing if the plan is not fused: then `out` has the sums.
std::vector<Tensor> exponentiate(Arguments arguments, const SoftmaxCall& call, const Tensor& out);

}  // namespace cutlass_ops
