// What the layers share: their prologue, and their autograd node. They are in C++
// because an autograd function in Python costs the host more than eager torch's whole layer.
#pragma once

#include <torch/csrc/dynamo/compiled_autograd.h>

#include "binding/layers/weight.h"
#include "binding/ops/node.h"

namespace cutlass_ops::layers {

// A layer's tensors as its node has them: x as a matrix, the weights, and a bias for each, which
// may be undefined.
struct Inputs {
  // FP8 needs no cast under autocast, since quantizing reads any dtype.
  Inputs(const Tensor& x, at::TensorList weights, at::TensorList biases, bool casts);

  Tensors all;

  const Tensor& x() const { return all[0]; }
  at::TensorList weights() const { return at::TensorList(all).slice(1, all.size() / 2); }
  at::TensorList biases() const { return at::TensorList(all).slice(1 + all.size() / 2); }
  // By torch.func or forward-mode AD, which take the layer in steps.
  bool are_transformed() const;
};

// The layer's result, with the leading dimensions of x.
Tensor shaped_like(const Tensor& x, const Tensor& rows);

// What a layer's derivative has besides the incoming gradients.
struct Backward {
  Options options;
  std::vector<ScalarType> dtypes;  // of x and the weights
  std::vector<bool> wanted;        // by the places of Inputs
  Tensors saved;                   // its own, so that it can free each after its last use
};

// Its first output is the result, as pipeline schedules assume. Any preactivations follow, so that
// a second derivative finds them in the graph.
class LayerBackward final : public autograd::Node {
 public:
  using Derivative = Tensors (*)(const Tensors& grads, Backward backward);

  void set_up(const char* name, Derivative derivative, const Inputs& inputs,
              const Options& options);
  // Once the preactivations have their history, so that they can be saved before it is computed.
  void set_result(const Tensor& result, at::TensorList preactivations);
  void save(const Tensor& tensor, bool is_needed = true);

  std::string name() const override { return name_; }
  Tensors apply(Tensors&& grads) override;
  void will_release_variables() override { releases_ = true; }
  void release_variables() override;

  // For compiled autograd.
  void compiled_args(autograd::CompiledNodeArgs& args) const override;
  Tensors apply_with_saved(const Tensors& grads, autograd::SwapSavedVariables& swapper) override;

 private:
  Backward unpacked();

  const char* name_;
  Derivative derivative_;
  Options options_;
  std::vector<ScalarType> dtypes_;
  std::vector<autograd::SavedVariable> saved_;
  std::vector<bool> is_output_;
  bool releases_ = false;
};

// Either may be undefined.
Tensor plus(const Tensor& grad, const Tensor& other);

Tensor column_sums(const Tensor& grad);

}  // namespace cutlass_ops::layers
