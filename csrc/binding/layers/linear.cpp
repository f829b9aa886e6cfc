// A linear layer: dense with an activation in its epilogue, or in FP8.
#include "binding/call/fusion.h"
#include "binding/layers/layer.h"
#include "binding/ops/ops.h"
#include "binding/ops/references.h"

namespace cutlass_ops::layers {
namespace {

template <class Weight>
Tensors linear_derivative(const Tensors& grads, Backward backward) {
  const auto& [options, to, wanted, saved, leading] = backward;
  const Tensor &matrix = saved[0], &preactivation = saved[1];
  const Operand x{{}, saved[2], {}, saved[3]};
  Tensors found(wanted.size());
  Tensor grad = backward.take_gradient(grads[0], found);
  if (grad.defined() && options.activation) {
    grad = apply_reference(epilogue_named("dactivate", options.activation), grad,
                           rows_of(preactivation), {})[0];
  }
  if (grads.size() > 1) grad = plus(grad, grads[1]);
  if (!grad.defined()) return found;
  const Operand operand = Weight::read_gradient(grad, {wanted[0], wanted[1]});
  if (wanted[0]) found[0] = backward.shaped_like_x(Weight{matrix}.dgrad(operand, {to[0].dtype}));
  if (wanted[1]) found[1] = Weight::wgrad(operand, x, to[1]);
  if (wanted[2]) found[2] = column_sums(grad, to[2]);
  return found;
}

template <class Weight>
Tensor run_linear(const Inputs& inputs, const Options& options) {
  const bool trains = autograd::compute_requires_grad(inputs.sources);
  const bool wants_matrix = trains && inputs.sources[1].requires_grad();
  const Weight weight{inputs.weights()};
  Operand x;
  Tensor result, preactivation;
  {
    const Unrecorded unrecorded(inputs.x());
    x = Weight::read_input(inputs.x(), {true, wants_matrix});
    if (options.activation) {
      const auto [hidden, saved] = weight.activated(x, inputs.biases(), options, trains, {});
      result = shaped_like(inputs.sources[0], hidden.rows);
      if (trains) preactivation = saved[0].is_same(hidden.rows) ? result : saved[0];
    } else {
      result = inputs.last_product(weight, x, options);
    }
  }
  if (!trains) return result;
  const auto node = make_node<LayerBackward>();
  node->set_up("FusedLinearBackward", linear_derivative<Weight>, inputs.sources, options);
  const at::TensorList others(&preactivation,
                              preactivation.defined() && !preactivation.is_same(result));
  for (const Tensor& own : others) autograd::set_history(own, node);
  node->set_result(result, others);
  node->save(inputs.weights()[0], inputs.x().requires_grad());
  node->save(preactivation);
  node->save(x.columns, wants_matrix);
  node->save(x.column_scales);
  return result;
}

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
              OptionalName activation, std::optional<ScalarType> fp8_result, OptionalName kernel,
              std::optional<int64_t> split_k, const OptionalTensor& residual) {
  TORCH_CHECK(!residual || !(bias || activation || fp8_result),
              "_linear: a residual takes no bias, no activation and no FP8");
  const Tensor added = bias.value_or(Tensor());
  const Inputs inputs(x, weight, fp8_result && added.defined() ? added.to(*fp8_result) : added,
                      residual.value_or(Tensor()), !fp8_result);
  Options options{fp8_result.value_or(inputs.x().scalar_type()),
                  {},
                  std::optional<std::string>(kernel),
                  {},
                  split_k};
  if (!fp8_result && !are_transformed(inputs.all)) {
    options.activation = activation;
    return run_linear<DenseWeight>(inputs, options);
  }
  // gemm has derivatives of its own.
  const Tensor result =
      fp8_result ? run_linear<Fp8Weight>(inputs, options)
                 : inputs.last_product(DenseWeight{inputs.weights()}, {inputs.x()}, options);
  options.activation = activation;
  return activation ? activate(result, options) : result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_composite(
      library, "_linear",
      "(Tensor x, Tensor weight, Tensor? bias, str? activation, ScalarType? fp8_result, "
      "str? kernel_name=None, int? split_k=None, Tensor? residual=None) -> Tensor",
      TORCH_FN(linear));
}

}  // namespace cutlass_ops::layers
