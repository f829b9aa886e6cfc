// The two passes over the heads of q, k and v as ops, and the reference, which autograd can follow.
#pragma once

#include "binding/call/block.h"

namespace cutlass_ops {

// A result of shape (outer, inner, its heads, width) for each part. It has `dtype` unless the part
// is only copied.
Tensors heads_forward(const Heads& heads, const HeadsTensors& given, ScalarType dtype);
Tensors heads_in_steps(const Heads& heads, const HeadsTensors& given, ScalarType dtype);

// The gradient of x, in `dtype`, and then that of each part's gain if they are asked for.
Tensors heads_backward(const Heads& heads, const HeadsTensors& given, at::TensorList grads,
                       ScalarType dtype, bool wants_gains);

}  // namespace cutlass_ops
