// What the layers need of autograd and autocast, and torch offers only in C++.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace cutlass_ops {

// In the backward of an autograd function: which of the inputs that its `needs_input_grad` marks
// this pass has a use for. autograd.grad may ask for only some.
std::vector<bool> gradients_asked_for(std::vector<bool> needs_input_grad);

// As autocast casts it for a product. The cast of a weight lasts until the region ends.
at::Tensor autocast_cast(const at::Tensor& tensor);

}  // namespace cutlass_ops
