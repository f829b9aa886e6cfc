// A linear layer: dense with an activation in its epilogue, or in FP8.
#include "binding/call/fusion.h"
#include "binding/layers/layer.h"
#include "binding/ops/ops.h"
#include "binding/ops/references.h"

namespace cutlass_ops::layers {
namespace {

template <class Weight>
Tensors linear_derivative(const Tensors& grads, Backward backward) {
  const auto& [options, to, wanted, saved, leading, attached] = backward;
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
  Operand operand = Weight::read_gradient(grad, {wanted[0], wanted[1], attached->has_adapters()});
  const Group group{0, matrix};
  operand.addend = attached->backward(group, operand, x.columns, wanted[0]);
  if (wanted[0]) {
    found[0] =
        backward.shaped_like_x(Weight{attached->dense(group, true)}.dgrad(operand, {to[0].dtype}));
  }
  if (wanted[1]) found[1] = Weight::wgrad(operand, x, to[1]);
  if (wanted[2]) found[2] = column_sums(grad, to[2]);
  return found;
}

template <class Weight>
Tensor run_linear(Inputs& inputs, const Options& options) {
  const bool trains = inputs.trains();
  const bool wants_matrix = trains && inputs.sources[1].requires_grad();
  const Group group{0, inputs.weights()};
  Operand x;
  Tensor result, preactivation;
  {
    const Unrecorded unrecorded(inputs.x());
    x = inputs.read_x<Weight>(wants_matrix);
    x.addend = inputs.attached.forward(group, x.columns);
    const Tensors matrices = inputs.attached.dense(group);
    const Weight weight{matrices};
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
  node->save(x.columns, wants_matrix || inputs.attached.needs_input(0, 1));
  node->save(x.column_scales);
  node->attach(std::move(inputs.attached));
  return result;
}

Tensor linear(Attachments attached, const Tensor& x, const Tensor& weight,
              const OptionalTensor& bias, OptionalName activation,
              std::optional<ScalarType> fp8_result, OptionalName kernel,
              std::optional<int64_t> split_k, const OptionalTensor& residual) {
  TORCH_CHECK(!residual || !(bias || activation),
              "_linear: a residual takes no bias and no activation");
  const Tensor matrix = attached.as_matrix(0, weight, x.sym_size(-1));
  Inputs inputs(x, matrix, bias.value_or(Tensor()), residual.value_or(Tensor()), fp8_result,
                std::move(attached));
  Options options{fp8_result.value_or(inputs.x().scalar_type()),
                  {},
                  std::optional<std::string>(kernel),
                  {},
                  split_k};
  if (!fp8_result && !inputs.is_transformed()) {
    options.activation = activation;
    return run_linear<DenseWeight>(inputs, options);
  }
  // gemm has derivatives of its own.
  const Group group{0, inputs.weights()};
  const Tensor result =
      fp8_result ? run_linear<Fp8Weight>(inputs, options)
                 : inputs.last_product(DenseWeight{inputs.attached.dense(group)},
                                       inputs.attached.in_steps(group, inputs.x()), options);
  options.activation = activation;
  return activation ? activate(result, options) : result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_layer<linear>(
      library, "_linear",
      "Tensor x, Tensor weight, Tensor? bias, str? activation, ScalarType? fp8_result, "
      "str? kernel_name=None, int? split_k=None, Tensor? residual=None",
      linear);
}

}  // namespace cutlass_ops::layers
