#include "binding/layers/layer.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_unsafe_view.h>

#include "binding/layers/support.h"
#include "binding/ops/node.h"
#include "binding/ops/norm.h"

namespace cutlass_ops::layers {
namespace {

c10::SymIntArrayRef leading_of(const Tensor& tensor) {
  return tensor.sym_sizes().slice(0, tensor.dim() - 1);
}

Tensor with_leading(c10::SymIntArrayRef leading, const Tensor& rows) {
  if (leading.size() == 1) return rows;
  c10::SymDimVector shape(leading);
  shape.push_back(rows.sym_size(1));
  return at::_unsafe_view_symint(rows, shape);
}

}  // namespace

Inputs::Inputs(const Tensor& x, at::TensorList weights, at::TensorList biases,
               const Tensor& residual, std::optional<ScalarType> fp8_result,
               Attachments attachments)
    : attached(std::move(attachments)), quantized(attached.take_quantized()) {
  TORCH_CHECK(quantized.empty() || (fp8_result && !attached.has_adapters()),
              "only an FP8 layer with no adapters takes a quantized x");
  const bool casts = !fp8_result && (x.is_cuda() || x.is_cpu()) &&
                     at::autocast::is_autocast_enabled(x.device().type());
  sources.push_back(casts                                   ? autocast_cast(x)
                    : fp8_result && attached.has_adapters() ? x.to(*fp8_result)
                                                            : x);
  all.push_back(rows_of(sources[0]));
  for (const Tensor& own : weights) {
    sources.push_back(own);
    all.push_back(casts ? autocast_cast(own) : own);
  }
  for (const Tensor& own : biases) {
    sources.push_back(own);
    all.push_back(!own.defined() ? own
                  : casts        ? autocast_cast(own)
                  : fp8_result   ? own.to(*fp8_result)
                                 : own);
  }
  sources.push_back(residual);
  all.push_back(residual.defined() ? rows_of(residual) : residual);
  attached.begin(all[0], weights.size());
}

bool Inputs::is_transformed() const {
  return are_transformed(all) || are_transformed(attached.factors());
}

bool are_transformed(at::TensorList tensors) {
  constexpr c10::DispatchKeySet kWrapped(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return std::any_of(tensors.begin(), tensors.end(), [&](const Tensor& own) {
    return own.defined() && (own.key_set().has_any(kWrapped) || autograd::isFwGradDefined(own));
  });
}

Unrecorded::Unrecorded(const Tensor& tensor) {
  if (!at::isTensorSubclassLike(tensor)) below_.emplace();
}

Tensor rows_of(const Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  return tensor.reshape_symint(
      {c10::multiply_integers(leading_of(tensor)), tensor.sym_sizes().back()});
}

Tensor shaped_like(const Tensor& x, const Tensor& rows) {
  return with_leading(leading_of(x), rows);
}

Tensor Backward::take_gradient(const Tensor& grad, Tensors& found) {
  if (!grad.defined()) return grad;
  if (wanted.back()) found.back() = grad;
  // Compiled autograd runs one derivative on gradients of many sizes.
  leading = c10::SymDimVector(leading_of(grad));
  return rows_of(grad.scalar_type() == options.dtype ? grad : grad.to(options.dtype));
}

Tensor Backward::shaped_like_x(const Tensor& rows) const { return with_leading(leading, rows); }

void LayerBackward::set_up(const char* name, Derivative derivative, at::TensorList inputs,
                           const Options& options) {
  set_next_edges(autograd::collect_next_edges(inputs));
  std::tie(name_, derivative_, options_) = std::tie(name, derivative, options);
  add_input_metadata(undefined_input{});  // keeps the result's place
  for (const Tensor& own : inputs)
    dtypes_.push_back(own.defined() ? own.scalar_type() : options.dtype);
  leading_ = c10::SymDimVector(leading_of(inputs[0]));
}

void LayerBackward::set_result(const Tensor& result, at::TensorList others) {
  clear_input_metadata();
  autograd::set_history(result, getptr());
  for (const Tensor& own : others) add_input_metadata(own);
}

void LayerBackward::set_outputs(at::TensorList outputs) {
  clear_input_metadata();
  for (const Tensor& own : outputs) autograd::set_history(own, getptr());
}

void LayerBackward::save(const Tensor& tensor, bool is_needed) {
  is_needed &= tensor.defined();
  held_.push_back(is_needed && is_held(tensor) ? tensor : Tensor());
  is_needed &= !held_.back().defined();
  is_output_.push_back(is_needed && tensor.grad_fn().get() == this);
  saved_.emplace_back(is_needed ? tensor : Tensor(), is_output_.back());
}

void LayerBackward::attach(Attachments attachments) {
  for (const Tensor& own : attachments.factors()) {
    add_next_edge(own.defined() ? autograd::impl::gradient_edge(own) : autograd::Edge());
    dtypes_.push_back(own.defined() ? own.scalar_type() : options_.dtype);
  }
  for (const Tensor& own : attachments.release_tensors()) save(own);
  attached_ = std::move(attachments);
}

Tensors LayerBackward::run(Derivative derivative, const Tensors& grads, Backward backward,
                           Attachments attached) {
  attached.restore(backward.saved, backward.wanted);
  const size_t count = backward.wanted.size();
  const std::vector of_factors(backward.destinations.begin() + count, backward.destinations.end());
  backward.attached = &attached;
  Tensors found = derivative(grads, std::move(backward)), sums, terms;
  for (size_t place = 0; place < of_factors.size(); ++place) {
    Tensor& own = found.emplace_back(std::move(attached.gradients()[place]));
    const Tensor& sum = of_factors[place].grad;
    // One launch must not add to a tensor twice, as it would if two weights share an A.
    const auto is_same = [&](const Tensor& other) { return other.is_same(sum); };
    if (!own.defined() || !sum.defined() || std::any_of(sums.begin(), sums.end(), is_same))
      continue;
    sums.push_back(sum);
    terms.push_back(std::exchange(own, {}));
  }
  if (!sums.empty()) at::_foreach_add_(sums, terms);
  return found;
}

Backward LayerBackward::unpacked() {
  const std::lock_guard lock(mutex_);
  Backward backward{options_, {}, {}, {}, leading_};
  for (size_t edge = 0; edge < num_outputs(); ++edge) {
    backward.destinations.push_back({dtypes_[edge]});
    backward.wanted.push_back(task_should_compute_output(edge));
  }
  TORCH_CHECK(!has_lost_held_, autograd::ERR_BACKWARD_TWICE);
  for (size_t place = 0; place < saved_.size(); ++place)
    backward.saved.push_back(held_[place].defined() ? held_[place]
                                                    : saved_[place].unpack(getptr()));
  return backward;
}

Tensors LayerBackward::apply(Tensors&& grads) {
  Backward backward = unpacked();
  if (releases_) release_variables();
  for (size_t edge = 1; edge < num_outputs(); ++edge) {
    const Tensor leaf = leaf_to_add_to(*this, edge);
    if (!leaf.defined() || !leaf.grad().defined()) continue;
    backward.destinations[edge].grad = leaf.grad();
    // Below autograd, a product that adds to it would not count as a write.
    autograd::impl::bump_version(leaf.grad());
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::optional<Unrecorded> unrecorded;
  if (grads[0].defined() && !is_followed(grads)) unrecorded.emplace(grads[0]);
  return run(derivative_, grads, std::move(backward), attached_);
}

void LayerBackward::release_variables() {
  const std::lock_guard lock(mutex_);
  for (autograd::SavedVariable& own : saved_) own.reset_data();
  for (Tensor& own : held_) has_lost_held_ |= std::exchange(own, {}).defined();
}

void LayerBackward::compiled_args(autograd::CompiledNodeArgs& args) const {
  const auto& [dtype, activation, kernel, backward_kernel, split_k, pass] = options_;
  args.collect(c10::str(name_, dtype, activation.value_or(""), " ", backward_kernel.value_or("")));
  if (const auto* norm = std::get_if<Norm>(&pass)) args.collect(norm->spelled());
  if (const auto* heads = std::get_if<Heads>(&pass)) args.collect(heads->spelled());
  args.collect(attached_.spelled());
  args.collect(dtypes_);
  args.collect(held_);
  for (size_t place = 0; place < saved_.size(); ++place)
    args.collect(saved_[place], is_output_[place]);
}

// Records a call of the derivative, whose only traced arguments are the saved tensors.
Tensors LayerBackward::apply_with_saved(const Tensors& grads,
                                        autograd::SwapSavedVariables& swapper) {
  using namespace torch::dynamo::autograd;
  swapper.before(saved_);
  swapper.before(held_);
  Backward backward = unpacked();
  const c10::IValue saved = IValuePacker<Tensors>::pack(std::exchange(backward.saved, {}));
  const auto call = [derivative = derivative_, backward, attached = attached_](
                        const Tensors& given, const autograd::ivalue_list& arguments) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Backward own = backward;
    own.saved = IValuePacker<Tensors>::unpack(arguments[0]);
    return run(derivative, given, std::move(own), attached);
  };
  const auto& compiler = getPyCompilerInterface();
  const std::string bound = compiler->bind_function(swapper.get_py_compiler(), name_, call,
                                                    {saved.type()}, /*is_custom_function=*/true);
  const auto metadata = IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>::pack(
      get_input_metadata(next_edges()));
  Tensors found = compiler->call_function(swapper.get_py_compiler(), "apply_functional", bound,
                                          grads, {saved}, metadata);
  swapper.after(saved_);
  swapper.after(held_);
  return found;
}

Tensor plus(const Tensor& grad, const Tensor& other) {
  return !other.defined() ? grad : grad.defined() ? grad.add(other) : other;
}

// A product with ones reads a tall matrix at the memory's rate, and `sum` at far less.
Tensor column_sums(const Tensor& grad, const Destination& to) {
  const ScalarType dtype = to.dtype == at::kFloat ? to.dtype : grad.scalar_type();
  constexpr int64_t kLeastRowsToMultiply = 2048;
  // A dynamic number of rows counts as many: to compare it would tie the graph to one answer.
  const c10::SymInt rows = grad.sym_size(0);
  // A float32 sum would show the order of its terms, so it takes one way for any number.
  const bool are_few = dtype == grad.scalar_type() &&
                       rows.maybe_as_int().value_or(kLeastRowsToMultiply) < kLeastRowsToMultiply;
  if (are_few || !grad.is_cuda() || grad.element_size() != 2 || grad.sym_size(1) % 8 != 0 ||
      !grad.is_contiguous()) {
    return grad.sum(0, false, dtype);
  }
  return plain_product(grad.new_ones_symint({1, rows}), grad, dtype).squeeze(0);
}

}  // namespace cutlass_ops::layers
