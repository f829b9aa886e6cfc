// Derivatives as a node like torch's own: autograd::Function would cost more on each call, and has
// neither forward mode nor torch.func.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "binding/call/arguments.h"

namespace cutlass_ops {

namespace autograd = torch::autograd;

// Of a product of a and b, with a third input that is added.
struct ProductBackward : autograd::Node {
  autograd::SavedVariable a, b;
  ScalarType dtype;

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    a.reset_data();
    b.reset_data();
  }
};

// torch holds nodes by shared_ptr in some supported versions, and by intrusive_ptr in others.
template <class Node, class Pointer = decltype(autograd::Edge::function)>
auto make_node() {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return std::shared_ptr<Node>(new Node, [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>();
  }
}

// A new node as the history of `result`. Each factor is saved only for the other's gradient.
template <class Node>
auto record_product(const Tensor& result, const Tensor& a, const Tensor& b,
                    const OptionalTensor& c) {
  const auto node = make_node<Node>();
  node->set_next_edges(autograd::collect_next_edges(a, b, c));
  if (b.requires_grad()) node->a = autograd::SavedVariable(a, false);
  if (a.requires_grad()) node->b = autograd::SavedVariable(b, false);
  node->dtype = a.scalar_type();
  autograd::set_history(result, node);
  return node;
}

// Whether a derivative must be taken in steps: for a second one, or for a batch of gradients.
inline bool is_followed(at::TensorList grads) {
  constexpr c10::DispatchKeySet kBatched(
      {c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched});
  return at::GradMode::is_enabled() ||
         std::any_of(grads.begin(), grads.end(), [&](const Tensor& own) {
           return own.defined() &&
                  (own.key_set().has_any(kBatched) || autograd::isFwGradDefined(own));
         });
}

inline Tensor times(const Tensor& tensor, const Scalar& factor) {
  return !factor.isSymbolic() && factor.toDouble() == 1 ? tensor : tensor.mul(factor);
}

inline Tensor tangent_of_c(const Tensor& c, const Scalar& beta, const Tensor& result) {
  return c._fw_grad(0).to(result.scalar_type()).mul(beta).expand_as(result);
}

inline bool is_column_major(const Tensor& tensor) {
  return is_one(tensor.sym_stride(-2)) &&
         TORCH_GUARD_OR_FALSE(tensor.sym_stride(-1).sym_eq(tensor.sym_size(-2)));
}

}  // namespace cutlass_ops
