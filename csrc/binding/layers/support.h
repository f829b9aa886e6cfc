// What the layers need of autograd and autocast, and torch offers only in C++.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <vector>

namespace cutlass_ops {

// In the backward of an autograd function: which of the inputs that its `needs_input_grad` marks
// this pass has a use for. autograd.grad may ask for only some.
std::vector<bool> gradients_asked_for(std::vector<bool> needs_input_grad);

// In a node's backward: the leaf at that edge, if the node may itself add to its `.grad`, and
// then give no gradient there. Undefined wherever anything could tell that from autograd's
// own adding.
at::Tensor leaf_to_add_to(const torch::autograd::Node& node, size_t edge);

// The same for the autograd function whose backward is running. Its edges count only its tensors.
at::Tensor input_to_add_to(size_t edge);

// Between these two calls, a layer's node holds these parameters itself. A checkpoint's hooks would
// hand it the same tensors, for three calls into Python each. The calls nest.
void begin_holding(std::vector<at::Tensor> parameters);
void end_holding();
bool is_held(const at::Tensor& tensor);

// As autocast casts it for a product. The cast of a weight lasts until the region ends.
at::Tensor autocast_cast(const at::Tensor& tensor);

}  // namespace cutlass_ops
