// The product of a loss with so few logits that torch takes their softmax.
#pragma once

#include <ATen/core/Tensor.h>

namespace cutlass_ops {

// A head's wide `x @ weight.T + bias` on the GPU, with zeros for the rows of x whose target is
// ignored, so that NaN there reaches no gradient. It is one call since the host binds a few tokens.
at::Tensor sums_without_ignored(const at::Tensor& x, const at::Tensor& weight,
                                const std::optional<at::Tensor>& bias, const at::Tensor& targets,
                                int64_t ignore_index);

}  // namespace cutlass_ops
