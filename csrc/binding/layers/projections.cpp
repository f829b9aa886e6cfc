// Linear layers of one input, as q, k and v are. Their results lie side by side, so each of the
// three products serves them all, from the weights as they lie.
#include <ATen/ops/cat.h>

#include "binding/layers/layer.h"
#include "binding/ops/ops.h"

namespace cutlass_ops::layers {
namespace {

// As one destination, if they can be. One product made them all, so their `.grad`s lie in a row.
std::optional<Destination> joined(at::ArrayRef<Destination> parts) {
  const auto& [dtype, first] = parts[0];
  int64_t rows = 0;
  for (const auto& [own_dtype, grad] : parts) {
    if (own_dtype != dtype || grad.defined() != first.defined()) return {};
    if (!grad.defined()) continue;
    if (!grad.is_alias_of(first) ||
        grad.storage_offset() != first.storage_offset() + rows * first.size(1))
      return {};
    rows += grad.size(0);
  }
  return Destination{
      dtype, first.defined() ? first.as_strided({rows, first.size(1)}, {first.size(1), 1}) : first};
}

template <class Weight>
Tensors projections_derivative(const Tensors& grads, Backward backward) {
  const auto& [options, to, wanted, saved, leading, attached] = backward;
  const at::TensorList weights = at::TensorList(saved).slice(2);
  const size_t count = weights.size();
  Tensors found(wanted.size());
  const Tensor grad = backward.take_gradient(grads[0], found);
  if (!grad.defined()) return found;
  const std::vector<c10::SymInt> widths = widths_of(weights);
  const auto how_many = [&](size_t first) {
    return size_t(std::count(wanted.begin() + first, wanted.begin() + first + count, true));
  };
  const Operand x{{}, saved[0], {}, saved[1]};
  const Operand operand =
      Weight::read_gradient(grad, {wanted[0], how_many(1) > 0, attached->has_adapters()});
  std::vector<Operand> parts = Weight{weights}.parts_of(operand);
  const Group group{0, weights};
  parts[0].addend = attached->backward(group, parts, x.columns, wanted[0]);
  if (wanted[0]) {
    found[0] =
        backward.shaped_like_x(Weight{attached->dense(group, true)}.dgrad(parts, {to[0].dtype}));
  }

  const auto share_out = [&](const Tensor& whole, size_t first) {
    size_t place = first;
    for (const Tensor& own : whole.split_with_sizes_symint(widths)) found[place++] = own;
  };
  if (const auto all =
          how_many(1) == count ? joined(at::ArrayRef(to).slice(1, count)) : std::nullopt) {
    if (const Tensor whole = Weight::wgrad(operand, x, *all); whole.defined()) share_out(whole, 1);
  } else {
    for (size_t i = 0; i < count; ++i) {
      if (wanted[1 + i]) found[1 + i] = Weight::wgrad(parts[i], x, to[1 + i]);
    }
  }
  if (how_many(1 + count) > 0) share_out(column_sums(grad, to[1 + count]), 1 + count);
  return found;
}

// With zeros for those that have none.
Tensor joined_biases(const Inputs& inputs, ScalarType dtype) {
  Tensors biases = inputs.biases().vec();
  if (std::none_of(biases.begin(), biases.end(), [](auto& own) { return own.defined(); }))
    return {};
  for (size_t i = 0; i < biases.size(); ++i) {
    if (!biases[i].defined())
      biases[i] = inputs.x().new_zeros_symint(inputs.weights()[i].sym_size(0), dtype);
  }
  return at::cat(biases);
}

template <class Weight>
Tensor run_projections(Inputs& inputs, const Options& options) {
  Attachments& attached = inputs.attached;
  const Group group{0, inputs.weights()};
  const size_t count = group.matrices.size();
  const bool in_steps = inputs.is_transformed();
  const bool trains = !in_steps && inputs.trains();
  const bool wants_weights =
      trains && autograd::compute_requires_grad(at::TensorList(inputs.sources).slice(1, count));
  std::optional<Unrecorded> unrecorded;
  if (!in_steps) unrecorded.emplace(inputs.x());
  Operand x = inputs.read_x<Weight>(wants_weights);
  x.addend = attached.forward(group, x.columns, in_steps);
  const Tensor result = shaped_like(
      inputs.sources[0],
      Weight{attached.dense(group)}.forward(x, joined_biases(inputs, options.dtype), options));
  if (!trains) return result;
  const auto node = make_node<LayerBackward>();
  node->set_up("FusedProjectionsBackward", projections_derivative<Weight>, inputs.sources, options);
  node->set_outputs(result);
  node->save(x.columns, wants_weights || attached.needs_input(0, count));
  node->save(x.column_scales);
  for (const Tensor& own : inputs.weights()) node->save(own);
  node->attach(std::move(attached));
  return result;
}

Tensor projections(Attachments attached, const Tensor& x, at::TensorList weights,
                   const OptionalTensors& biases, std::optional<ScalarType> fp8_result) {
  TORCH_CHECK(biases.size() == weights.size(), "_projections: each weight needs a bias or None");
  Tensors matrices;
  for (const Tensor& own : weights) {
    TORCH_CHECK(!fp8_result || own.sym_size(0) % kScaleBlock == 0,
                "_projections: in FP8, each result needs whole blocks of columns");
    matrices.push_back(attached.as_matrix(matrices.size(), own, x.sym_size(-1)));
  }
  Inputs inputs(x, matrices, tensors_in(biases), {}, fp8_result, std::move(attached));
  const Options options{fp8_result.value_or(inputs.x().scalar_type())};
  return (fp8_result ? run_projections<Fp8Weight> : run_projections<DenseWeight>)(inputs, options);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_layer<projections>(library, "_projections",
                            "Tensor x, Tensor[] weights, Tensor?[] biases, ScalarType? "
                            "fp8_result=None",
                            projections);
}

}  // namespace cutlass_ops::layers
