// A linear layer: dense with an activation in its epilogue, or in FP8.
#include "binding/call/fusion.h"
#include "binding/layers/layer.h"
#include "binding/ops/ops.h"
#include "binding/ops/references.h"

namespace cutlass_ops::layers {
namespace {

template <class Weight>
Tensors linear_derivative(const Tensors& grads, Backward backward) {
  const auto& [options, dtypes, wanted, saved] = backward;
  const Tensor &matrix = saved[0], &preactivation = saved[1];
  const Operand x{{}, saved[2], {}, saved[3]};
  Tensor grad = grads[0];
  if (grad.defined() && options.activation) {
    grad = apply_reference(epilogue_named("dactivate", options.activation), grad, preactivation,
                           {})[0];
  }
  if (grads.size() > 1) grad = plus(grad, grads[1]);
  Tensors found(wanted.size());
  if (!grad.defined()) return found;
  const Operand operand = Weight::read_gradient(grad, {wanted[0], wanted[1]});
  if (wanted[0]) found[0] = Weight{matrix}.dgrad(operand, {dtypes[0]});
  if (wanted[1]) found[1] = Weight::wgrad(operand, x, dtypes[1]);
  if (wanted[2]) found[2] = column_sums(grad);
  return found;
}

template <class Weight>
Tensor run_linear(const Inputs& inputs, const Options& options) {
  const bool trains = autograd::compute_requires_grad(inputs.all);
  const bool wants_matrix = trains && inputs.weights()[0].requires_grad();
  const Weight weight{inputs.weights()};
  Operand x;
  Activated made;
  {
    const at::NoGradGuard no_grad;
    x = Weight::read_input(inputs.x(), {true, wants_matrix});
    made = options.activation ? weight.activated(x, inputs.biases(), options, trains, {})
                              : Activated{{weight.forward(x, inputs.biases()[0], options)}};
  }
  const Tensor& result = made.hidden.rows;
  if (!trains) return result;
  const Tensor preactivation = options.activation ? made.preactivations[0] : Tensor();
  const auto node = make_node<LayerBackward>();
  node->set_up("FusedLinearBackward", linear_derivative<Weight>, inputs, options);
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
              std::optional<int64_t> split_k) {
  const Tensor added = bias.value_or(Tensor());
  const Inputs inputs(x, weight, fp8_result && added.defined() ? added.to(*fp8_result) : added,
                      !fp8_result);
  Options options{fp8_result.value_or(inputs.x().scalar_type()),
                  {},
                  std::optional<std::string>(kernel),
                  {},
                  split_k};
  if (activation && !fp8_result && !inputs.are_transformed()) {
    options.activation = *activation;
    return shaped_like(x, run_linear<DenseWeight>(inputs, options));
  }
  // gemm has derivatives of its own.
  const Tensor result =
      fp8_result ? run_linear<Fp8Weight>(inputs, options)
                 : DenseWeight{inputs.weights()}.forward({inputs.x()}, inputs.biases()[0], options);
  options.activation = activation;
  return shaped_like(x, activation ? activate(result, options) : result);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_composite(
      library, "_linear",
      "(Tensor x, Tensor weight, Tensor? bias, str? activation, ScalarType? fp8_result, "
      "str? kernel_name=None, int? split_k=None) -> Tensor",
      TORCH_FN(linear));
}

}  // namespace cutlass_ops::layers
