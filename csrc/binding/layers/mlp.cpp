// An MLP of two weights, or of three with a gate. The activation or the gate is a forward product's
// epilogue, and its derivative a backward one's.
#include <ATen/ops/zeros_like.h>

#include "binding/layers/layer.h"
#include "binding/ops/ops.h"

namespace cutlass_ops::layers {
namespace {

// Which gradients are wanted, by the places of Inputs. The first layer has `parts` weights.
struct Wanted {
  std::vector<bool> at;
  const Attachments& attached;
  size_t parts = at.size() / 2 - 2, down = 1 + parts;

  size_t bias_of(size_t weight) const { return weight + down; }
  bool first_weights() const { return at[1] || at[parts]; }
  bool preactivations() const {
    return at[0] || first_weights() || at[bias_of(1)] || at[bias_of(parts)] ||
           attached.trains(0, parts);
  }
  bool hidden() const { return at[down] || attached.needs_input(parts, 1); }
};

template <class Weight>
Tensors mlp_derivative(const Tensors& grads, Backward backward) {
  auto& [options, to, places, saved, leading, attached] = backward;
  const Wanted wanted{places, *attached};
  const Operand x{{}, saved[0], {}, saved[1]};
  Operand hidden{{}, saved[2], {}, saved[3]};
  const Tensor down = saved[4];
  const Tensors first(saved.begin() + 5, saved.begin() + 5 + wanted.parts);
  Tensors preactivations(saved.begin() + 5 + wanted.parts, saved.end());
  saved.clear();

  Tensors found(places.size());
  const Uses uses{wanted.at[0], wanted.first_weights(), attached->has_adapters()};
  std::vector<Operand> of_parts(wanted.parts);
  if (const Tensor grad = backward.take_gradient(grads[0], found); grad.defined()) {
    Operand operand = Weight::read_gradient(
        grad, {wanted.preactivations(), wanted.at[wanted.down], uses.by_adapters});
    const bool reads_hidden = wanted.at[wanted.down] || attached->trains(wanted.parts, 1);
    if (reads_hidden && at::GradMode::is_enabled() && !preactivations.empty())
      hidden.columns = activate(preactivations, options);
    if (wanted.at[wanted.down])
      found[wanted.down] = Weight::wgrad(operand, hidden, to[wanted.down]);
    const Group last{wanted.parts, down};
    operand.addend = attached->backward(last, operand, hidden.columns, wanted.preactivations());
    hidden = {};
    operand.columns.reset();
    if (const size_t bias = wanted.bias_of(wanted.down); wanted.at[bias])
      found[bias] = column_sums(grad, to[bias]);
    if (wanted.preactivations())
      of_parts =
          Weight{attached->dense(last, true)}.dactivated(operand, preactivations, options, uses);
  }
  // A second derivative may reach some preactivations, and not the result.
  if (std::any_of(grads.begin() + 1, grads.end(), [](auto& own) { return own.defined(); })) {
    for (size_t i = 0; i < wanted.parts; ++i) {
      const Tensor own = grads[1 + i].defined() ? grads[1 + i] : at::zeros_like(preactivations[i]);
      of_parts[i] = Weight::read_gradient(plus(of_parts[i].rows, own), uses);
    }
  } else if (!grads[0].defined()) {
    return found;
  }
  preactivations.clear();

  const Group group{0, first};
  of_parts[0].addend = attached->backward(group, of_parts, x.columns, wanted.at[0]);
  if (wanted.at[0]) {
    found[0] =
        backward.shaped_like_x(Weight{attached->dense(group, true)}.dgrad(of_parts, {to[0].dtype}));
  }
  for (size_t i = 1; i <= wanted.parts; ++i) {
    const Operand own = std::move(of_parts[i - 1]);
    if (wanted.at[i]) found[i] = Weight::wgrad(own, x, to[i]);
    if (const size_t bias = wanted.bias_of(i); wanted.at[bias])
      found[bias] = column_sums(own.rows, to[bias]);
  }
  return found;
}

template <class Weight>
Tensor run_mlp(Inputs& inputs, const Options& options) {
  const bool trains = inputs.trains();
  std::vector<bool> places;
  for (const Tensor& own : inputs.sources)
    places.push_back(trains && own.defined() && own.requires_grad());
  Attachments& attached = inputs.attached;
  const Wanted wanted{places, attached};
  const Group first{0, inputs.weights().slice(0, wanted.parts)},
      down{wanted.parts, inputs.weights().back()};
  const bool wants_down = wanted.at[wanted.down];
  std::optional<Unrecorded> unrecorded(inputs.x());
  Operand x = inputs.read_x<Weight>(wanted.first_weights());
  x.addend = attached.forward(first, x.columns);
  auto [hidden, preactivations] =
      Weight{attached.dense(first)}.activated(x, inputs.biases(), options, wanted.preactivations(),
                                              {true, wants_down, attached.has_adapters()});
  x.rows.reset();
  hidden.addend = attached.forward(down, hidden.columns);
  const auto finish = [&](const Operand& own) {
    return inputs.last_product(Weight{attached.dense(down)}, own, {options.dtype});
  };
  if (!trains) return finish(hidden);

  // Saved before the last product, so that a checkpoint's second pass can stop short of it.
  unrecorded.reset();
  const auto node = make_node<LayerBackward>();
  node->set_up("FusedMlpBackward", mlp_derivative<Weight>, inputs.sources, options);
  for (const Tensor& own : preactivations) autograd::set_history(own, node);
  node->save(x.columns, wanted.first_weights() || attached.needs_input(0, wanted.parts));
  node->save(x.column_scales);
  node->save(hidden.columns, wanted.hidden());
  node->save(hidden.column_scales);
  node->save(down.matrices[0], wanted.preactivations());
  for (const Tensor& own : first.matrices) node->save(own, wanted.at[0]);
  for (const Tensor& own : preactivations) node->save(own);
  node->attach(attached);
  unrecorded.emplace(inputs.x());
  const Tensor result = finish(hidden);
  node->set_result(result, preactivations);
  return result;
}

Tensor mlp(Attachments attached, const Tensor& x, const Tensor& w1, const OptionalTensor& b1,
           const Tensor& w2, const OptionalTensor& b2, std::string_view activation,
           std::optional<ScalarType> fp8_result, OptionalName kernel, OptionalName backward_kernel,
           const OptionalTensor& up, const OptionalTensor& up_bias,
           const OptionalTensor& residual) {
  TORCH_CHECK(!residual || !b2, "_mlp: a residual takes no last bias");
  TORCH_CHECK(!fp8_result || (up && !b1 && !up_bias), "_mlp: FP8 takes a gate with no biases");
  TORCH_CHECK(!fp8_result || !attached.has_adapters() || w1.sym_size(0) % kScaleBlock == 0,
              "_mlp: adapters in FP8 need whole blocks of hidden values");
  Tensors weights{w1, w2}, biases{b1.value_or(Tensor()), b2.value_or(Tensor())};
  if (up)
    weights.insert(weights.begin() + 1, *up),
        biases.insert(biases.begin() + 1, up_bias.value_or(Tensor()));
  const size_t parts = weights.size() - 1;
  for (size_t i = 0; i <= parts; ++i)
    weights[i] =
        attached.as_matrix(i, weights[i], i < parts ? x.sym_size(-1) : weights[0].sym_size(0));
  Inputs inputs(x, weights, biases, residual.value_or(Tensor()), fp8_result, std::move(attached));
  using Name = std::optional<std::string>;
  const Options options{fp8_result.value_or(inputs.x().scalar_type()), Name(activation),
                        Name(kernel), Name(backward_kernel)};
  if (fp8_result) return run_mlp<Fp8Weight>(inputs, options);
  if (!inputs.is_transformed()) return run_mlp<DenseWeight>(inputs, options);
  Attachments& own = inputs.attached;
  const Group first{0, inputs.weights().slice(0, parts)}, down{parts, inputs.weights().back()};
  const Operand hidden =
      DenseWeight{own.dense(first)}
          .activated_in_steps(own.in_steps(first, inputs.x()), inputs.biases(), options)
          .hidden;
  return inputs.last_product(DenseWeight{own.dense(down)}, own.in_steps(down, hidden.rows),
                             {options.dtype});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_layer<mlp>(
      library, "_mlp",
      "Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, str activation, "
      "ScalarType? fp8_result, str? kernel_name, str? backward_kernel, Tensor? up=None, "
      "Tensor? up_bias=None, Tensor? residual=None",
      mlp);
}

}  // namespace cutlass_ops::layers
