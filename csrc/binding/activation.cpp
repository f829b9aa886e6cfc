#include "binding/activation.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

namespace cutlass_ops {

using Op = Epilogue::Op;

namespace {

const char* form_of(Activation activation) {
  return activation == Activation::gelu_tanh ? "tanh" : "none";
}

Tensor activate(Activation activation, const Tensor& inputs) {
  return activation == Activation::relu   ? inputs.relu()
         : activation == Activation::silu ? at::silu(inputs)
                                          : at::gelu(inputs, form_of(activation));
}

Tensor backpropagate(Activation activation, const Tensor& grad, const Tensor& inputs) {
  return activation == Activation::relu   ? at::threshold_backward(grad, inputs, 0)
         : activation == Activation::silu ? at::silu_backward(grad, inputs)
                                          : at::gelu_backward(grad, inputs, form_of(activation));
}

Tensor bare_product(const Arguments& arguments, const Tensor& b) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const OptionalTensor added = arguments.epilogue.is_backward() ? std::nullopt : arguments.c;
  return gemm_op().call(arguments.a, b, added, 1, 1, {}, {}, arguments.kernel, arguments.split_k,
                        {});
}

}  // namespace

Epilogue epilogue_of(Op op, std::string_view activation, bool keeps_inputs) {
  for (const Activation known :
       {Activation::relu, Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
    if (activation == name_of(known))
      return {op, known, keeps_inputs && !Epilogue{op}.is_backward()};
  }
  TORCH_CHECK_VALUE(false, "there is no activation named '", activation, "'");
}

Computed activation_pass(const Arguments& arguments, const Tensor& product) {
  const Activation activation = arguments.epilogue.activation;
  const auto kept = [&](const Tensor& own) {
    return arguments.epilogue.keeps_inputs ? own : Tensor();
  };
  switch (arguments.epilogue.op) {
    case Op::activate:
      return {activate(activation, product), {kept(product)}};
    case Op::backpropagate:
      return {backpropagate(activation, product, *arguments.c)};
    case Op::gate: {
      const Tensor up = bare_product(arguments, *arguments.paired);
      return {activate(activation, product).mul(up), {kept(product), kept(up)}};
    }
    case Op::backpropagate_gate:
      return {backpropagate(activation, product.mul(*arguments.paired), *arguments.c),
              {product.mul(activate(activation, *arguments.c))}};
    default:
      return {product};
  }
}

Computed compute_in_two_steps(const Arguments& arguments) {
  return activation_pass(arguments, bare_product(arguments, arguments.b));
}

}  // namespace cutlass_ops
