#include "binding/layers/layer.h"

#include <ATen/autocast_mode.h>

#include "binding/layers/support.h"

namespace cutlass_ops::layers {

Inputs::Inputs(const Tensor& x, at::TensorList weights, at::TensorList biases, bool casts) {
  const c10::SymIntArrayRef sizes = x.sym_sizes();
  const c10::SymInt rows = c10::multiply_integers(sizes.slice(0, sizes.size() - 1));
  all.push_back(x.dim() == 2 ? x : x.reshape_symint({rows, sizes.back()}));
  all.insert(all.end(), weights.begin(), weights.end());
  all.insert(all.end(), biases.begin(), biases.end());
  if (!casts || !(x.is_cuda() || x.is_cpu()) ||
      !at::autocast::is_autocast_enabled(x.device().type()))
    return;
  for (Tensor& own : all) {
    if (own.defined()) own = autocast_cast(own);
  }
}

bool Inputs::are_transformed() const {
  constexpr c10::DispatchKeySet kWrapped(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return std::any_of(all.begin(), all.end(), [&](const Tensor& own) {
    return own.defined() && (own.key_set().has_any(kWrapped) || autograd::isFwGradDefined(own));
  });
}

Tensor shaped_like(const Tensor& x, const Tensor& rows) {
  if (x.dim() == 2) return rows;
  c10::SymDimVector shape(x.sym_sizes());
  shape.back() = rows.sym_size(1);
  return rows.view_symint(shape);
}

void LayerBackward::set_up(const char* name, Derivative derivative, const Inputs& inputs,
                           const Options& options) {
  set_next_edges(autograd::collect_next_edges(inputs.all));
  std::tie(name_, derivative_, options_) = std::tie(name, derivative, options);
  add_input_metadata(undefined_input{});  // keeps the result's place
  dtypes_.push_back(inputs.x().scalar_type());
  for (const Tensor& weight : inputs.weights()) dtypes_.push_back(weight.scalar_type());
}

void LayerBackward::set_result(const Tensor& result, at::TensorList preactivations) {
  clear_input_metadata();
  autograd::set_history(result, getptr());
  for (const Tensor& own : preactivations) add_input_metadata(own);
}

void LayerBackward::save(const Tensor& tensor, bool is_needed) {
  is_needed &= tensor.defined();
  is_output_.push_back(is_needed && tensor.grad_fn().get() == this);
  saved_.emplace_back(is_needed ? tensor : Tensor(), is_output_.back());
}

Backward LayerBackward::unpacked() {
  const std::lock_guard lock(mutex_);
  Backward backward{options_, dtypes_};
  for (size_t edge = 0; edge < num_outputs(); ++edge)
    backward.wanted.push_back(task_should_compute_output(edge));
  for (const autograd::SavedVariable& own : saved_) backward.saved.push_back(own.unpack(getptr()));
  return backward;
}

Tensors LayerBackward::apply(Tensors&& grads) {
  Backward backward = unpacked();
  if (releases_) release_variables();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return derivative_(grads, std::move(backward));
}

void LayerBackward::release_variables() {
  const std::lock_guard lock(mutex_);
  for (autograd::SavedVariable& own : saved_) own.reset_data();
}

void LayerBackward::compiled_args(autograd::CompiledNodeArgs& args) const {
  const auto& [dtype, activation, kernel, backward_kernel, split_k] = options_;
  args.collect(c10::str(name_, dtype, activation.value_or(""), " ", backward_kernel.value_or("")));
  args.collect(dtypes_);
  for (size_t place = 0; place < saved_.size(); ++place)
    args.collect(saved_[place], is_output_[place]);
}

// Records a call of the derivative, whose only traced arguments are the saved tensors.
Tensors LayerBackward::apply_with_saved(const Tensors& grads,
                                        autograd::SwapSavedVariables& swapper) {
  using namespace torch::dynamo::autograd;
  swapper.before(saved_);
  Backward backward = unpacked();
  const c10::IValue saved = IValuePacker<Tensors>::pack(std::exchange(backward.saved, {}));
  const auto run = [derivative = derivative_, backward](const Tensors& given,
                                                        const autograd::ivalue_list& arguments) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return derivative(given, {backward.options, backward.dtypes, backward.wanted,
                              IValuePacker<Tensors>::unpack(arguments[0])});
  };
  const auto& compiler = getPyCompilerInterface();
  const std::string bound = compiler->bind_function(swapper.get_py_compiler(), name_, run,
                                                    {saved.type()}, /*is_custom_function=*/true);
  const auto metadata = IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>::pack(
      get_input_metadata(next_edges()));
  Tensors found = compiler->call_function(swapper.get_py_compiler(), "apply_functional", bound,
                                          grads, {saved}, metadata);
  swapper.after(saved_);
  return found;
}

Tensor plus(const Tensor& grad, const Tensor& other) {
  return !other.defined() ? grad : grad.defined() ? grad.add(other) : other;
}

// A product with ones reads a tall matrix at the memory's rate, and `sum` at far less.
Tensor column_sums(const Tensor& grad) {
  constexpr int64_t kLeastRowsToMultiply = 2048;
  // A dynamic number of rows counts as many: to compare it would tie the graph to one answer.
  const c10::SymInt rows = grad.sym_size(0);
  if (rows.maybe_as_int().value_or(kLeastRowsToMultiply) < kLeastRowsToMultiply ||
      !grad.is_cuda() || grad.element_size() != 2 || grad.sym_size(1) % 8 != 0 ||
      !grad.is_contiguous()) {
    return grad.sum(0);
  }
  return plain_product(grad.new_ones_symint({1, rows}), grad).squeeze(0);
}

}  // namespace cutlass_ops::layers
