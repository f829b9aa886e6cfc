// The adapters' two passes, and dequantizing, as ops. call/adapters.h has the algebra.
#pragma once

#include "binding/call/adapters.h"

namespace cutlass_ops {

// t and u. Each adapter's columns begin at its start, among `width`. With `in_steps`, autograd and
// torch.func can follow it.
Tensors adapters_forward(const Adapters& adapters, const Tensor& x, at::IntArrayRef starts,
                         int64_t width, bool in_steps);

// With `keeps_range`, b and dt do not underflow float16 on their way to the gradients of a.
AdapterResults adapters_backward(const Adapters& adapters, AdapterGrads given, bool wants_x,
                                 bool keeps_range);

// `codes` has a row of bytes for each of the weight's. Undefined tensors may end the packing.
Tensor dequantized(const Tensor& codes, at::TensorList packing, ScalarType dtype, bool is_backward);

}  // namespace cutlass_ops
