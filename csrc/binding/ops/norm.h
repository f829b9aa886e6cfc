// A norm's two passes as ops, and their references, which autograd can follow.
#pragma once

#include "binding/call/block.h"

namespace cutlass_ops {

// Whether a block's passes take these tensors, of which any but the first may be undefined. On the
// CPU they are ATen's steps.
bool suit_block_passes(at::TensorList tensors, ScalarType result);

// The result, and the sum with a residual that is added first. With no dtype, an RMS norm gives
// each row's float32 factor in place of the result.
Tensors norm_forward(const Norm& norm, const Tensor& x, const Tensor& gain, const Tensor& residual,
                     std::optional<ScalarType> dtype);
Tensors norm_in_steps(const Norm& norm, const Tensor& x, const Tensor& gain, const Tensor& residual,
                      ScalarType dtype);

// The gradient of what was normalized, that times the scale, and the gain's. The last two are
// there if they are asked for.
std::array<Tensor, 3> norm_backward(const Norm& norm, const NormGrads& given,
                                    std::optional<ScalarType> branch_dtype, bool wants_gain);

// The gradients of x and of any gain, in float32 or wider.
std::pair<Tensor, Tensor> norm_gradients_in_steps(const Norm& norm, const Tensor& x,
                                                  const Tensor& gain, const Tensor& dy);

Tensor widened(const Tensor& tensor);

}  // namespace cutlass_ops
