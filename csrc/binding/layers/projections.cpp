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

Tensors projections_derivative(const Tensors& grads, Backward backward) {
  const auto& [options, to, wanted, saved, leading, attached] = backward;
  const at::TensorList weights = at::TensorList(saved).slice(1);
  const size_t count = weights.size();
  Tensors found(wanted.size());
  const Tensor grad = backward.take_gradient(grads[0], found);
  if (!grad.defined()) return found;
  std::vector<c10::SymInt> widths;
  for (const Tensor& own : weights) widths.push_back(own.sym_size(0));
  std::vector<Operand> parts;
  for (const Tensor& own : grad.split_with_sizes_symint(widths, 1)) parts.push_back({own, own});
  const Operand x{{}, saved[0]};
  const Group group{0, weights};
  parts[0].addend = attached->backward(group, parts, x.columns, wanted[0]);
  if (wanted[0]) {
    found[0] =
        backward.shaped_like_x(DenseWeight{attached->dense(group, true)}.dgrad(parts, options));
  }

  const auto share_out = [&](const Tensor& whole, size_t first) {
    size_t place = first;
    for (const Tensor& own : whole.split_with_sizes_symint(widths)) found[place++] = own;
  };
  const auto how_many = [&](size_t first) {
    return size_t(std::count(wanted.begin() + first, wanted.begin() + first + count, true));
  };
  if (const auto all =
          how_many(1) == count ? joined(at::ArrayRef(to).slice(1, count)) : std::nullopt) {
    if (const Tensor whole = DenseWeight::wgrad({{}, grad}, x, *all); whole.defined())
      share_out(whole, 1);
  } else {
    for (size_t i = 0; i < count; ++i) {
      if (wanted[1 + i]) found[1 + i] = DenseWeight::wgrad(parts[i], x, to[1 + i]);
    }
  }
  if (how_many(1 + count) > 0) share_out(column_sums(grad, to[1 + count]), 1 + count);
  return found;
}

// With zeros for those that have none.
Tensor joined_biases(const Inputs& inputs) {
  Tensors biases = inputs.biases().vec();
  if (std::none_of(biases.begin(), biases.end(), [](auto& own) { return own.defined(); }))
    return {};
  for (size_t i = 0; i < biases.size(); ++i) {
    if (!biases[i].defined())
      biases[i] = inputs.x().new_zeros_symint(inputs.weights()[i].sym_size(0));
  }
  return at::cat(biases);
}

Tensor projections(Attachments attachments, const Tensor& x, at::TensorList weights,
                   const OptionalTensors& biases) {
  TORCH_CHECK(biases.size() == weights.size(), "_projections: each weight needs a bias or None");
  Tensors matrices;
  for (const Tensor& own : weights)
    matrices.push_back(attachments.as_matrix(matrices.size(), own, x.sym_size(-1)));
  Inputs inputs(x, matrices, tensors_in(biases), {}, true, std::move(attachments));
  Attachments& attached = inputs.attached;
  const Group group{0, inputs.weights()};
  const Options options{inputs.x().scalar_type()};
  const bool in_steps = inputs.is_transformed();
  const bool trains = !in_steps && inputs.trains();
  std::optional<Unrecorded> unrecorded;
  if (!in_steps) unrecorded.emplace(x);
  const Operand operand{inputs.x(), {}, {}, {}, attached.forward(group, inputs.x(), in_steps)};
  const Tensor result = shaped_like(
      x, DenseWeight{attached.dense(group)}.forward(operand, joined_biases(inputs), options));
  if (!trains) return result;
  const auto node = make_node<LayerBackward>();
  node->set_up("FusedProjectionsBackward", projections_derivative, inputs.sources, options);
  node->set_outputs(result);
  node->save(inputs.x(), attached.needs_input(0, weights.size()) ||
                             std::any_of(weights.begin(), weights.end(),
                                         [](auto& own) { return own.requires_grad(); }));
  for (const Tensor& own : inputs.weights()) node->save(own);
  node->attach(std::move(attached));
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_layer<projections>(library, "_projections", "Tensor x, Tensor[] weights, Tensor?[] biases",
                            projections);
}

}  // namespace cutlass_ops::layers
