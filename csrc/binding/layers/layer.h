// What the layers share: their prologue, and their autograd node. They are in C++
// because an autograd function in Python costs the host more than eager torch's whole layer.
#pragma once

#include <torch/csrc/dynamo/compiled_autograd.h>

#include "binding/layers/attachments.h"
#include "binding/ops/node.h"

namespace cutlass_ops::layers {

// A new result, with the leading dimensions of x.
Tensor shaped_like(const Tensor& x, const Tensor& rows);

// A layer's tensors: x, the weights, a bias for each, and the residual. Those after the weights may
// be undefined.
struct Inputs {
  // With an `fp8_result`, weights need no cast under autocast, since quantizing reads any dtype.
  Inputs(const Tensor& x, at::TensorList weights, at::TensorList biases, const Tensor& residual,
         std::optional<ScalarType> fp8_result, Attachments attachments);

  Tensors all;  // as the products read them: cast, and with x and the residual as matrices
  // As autograd knows them. A float32 weight's gradient goes past its cast, and is never rounded.
  Tensors sources;
  Attachments attached;
  // As `_in_blocks` gives x, if a norm has made that. Then x itself has no values.
  at::TensorList quantized;

  template <class Weight>
  Operand read_x(bool by_columns) const {
    if (quantized.empty())
      return Weight::read_input(x(), {true, by_columns, attached.has_adapters()});
    if (!by_columns) return {quantized.at(0), {}, quantized.at(1)};
    return {quantized.at(0), quantized.at(2), quantized.at(1), quantized.at(3)};
  }

  bool trains() const { return autograd::compute_requires_grad(sources, attached.factors()); }
  bool is_transformed() const;

  const Tensor& x() const { return all[0]; }
  at::TensorList weights() const { return at::TensorList(all).slice(1, all.size() / 2 - 1); }
  at::TensorList biases() const {
    return at::TensorList(all).slice(all.size() / 2, all.size() / 2 - 1);
  }
  const Tensor& residual() const { return all.back(); }

  // The layer's result, with its last bias or else its residual, whose dtype it then has.
  template <class Weight>
  Tensor last_product(const Weight& weight, const Operand& x, Options options) const {
    if (residual().defined()) options.dtype = residual().scalar_type();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return shaped_like(
        sources[0],
        weight.forward(x, residual().defined() ? residual() : biases().back(), options));
  }
};

// By torch.func or forward-mode AD, which take a layer in steps.
bool are_transformed(at::TensorList tensors);

// While it lives, autograd records nothing. For a plain tensor it is not even asked, which saves
// the host about a microsecond on each view and each product.
class Unrecorded {
 public:
  explicit Unrecorded(const Tensor& tensor);

 private:
  const at::NoGradGuard no_grad_;
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_;
};

// With its leading dimensions as one.
Tensor rows_of(const Tensor& tensor);

// What a layer's derivative has besides the incoming gradients. Lists go by the places of its
// inputs.
struct Backward {
  Options options;
  std::vector<Destination> destinations;
  std::vector<bool> wanted;
  Tensors saved;              // its own, so that it can free each after its last use
  c10::SymDimVector leading;  // the dimensions of x but the last
  Attachments* attached;      // which keep their own gradients

  // Gives the incoming gradient as the products read it. The residual's is that very one.
  Tensor take_gradient(const Tensor& grad, Tensors& found);
  Tensor shaped_like_x(const Tensor& rows) const;
};

// Its first output is the result, as pipeline schedules assume. Any preactivations follow, so that
// a second derivative finds them in the graph.
class LayerBackward final : public autograd::Node {
 public:
  using Derivative = Tensors (*)(const Tensors& grads, Backward backward);

  void set_up(const char* name, Derivative derivative, at::TensorList inputs,
              const Options& options);
  // Once the other outputs have their history, so that they can be saved before it is computed.
  void set_result(const Tensor& result, at::TensorList others);
  // All at once.
  void set_outputs(at::TensorList outputs);
  void save(const Tensor& tensor, bool is_needed = true);
  // After all else is saved. Their factors become its last inputs.
  void attach(Attachments attachments);

  std::string name() const override { return name_; }
  Tensors apply(Tensors&& grads) override;
  void will_release_variables() override { releases_ = true; }
  void release_variables() override;

  // For compiled autograd.
  void compiled_args(autograd::CompiledNodeArgs& args) const override;
  Tensors apply_with_saved(const Tensors& grads, autograd::SwapSavedVariables& swapper) override;

 private:
  Backward unpacked();
  static Tensors run(Derivative derivative, const Tensors& grads, Backward backward,
                     Attachments attached);

  const char* name_;
  Derivative derivative_;
  Options options_;
  Attachments attached_;  // without their tensors
  std::vector<ScalarType> dtypes_;
  c10::SymDimVector leading_;
  std::vector<autograd::SavedVariable> saved_;
  Tensors held_;  // in the places of saved_, as `begin_holding` asks
  std::vector<bool> is_output_;
  bool releases_ = false, has_lost_held_ = false;
};

// Either may be undefined.
Tensor plus(const Tensor& grad, const Tensor& other);

Tensor column_sums(const Tensor& grad, const Destination& to);

}  // namespace cutlass_ops::layers
