#include "binding/activation.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

namespace cutlass_ops {

using Op = Epilogue::Op;

Epilogue epilogue_named(OptionalName activation, bool backward, bool keeps_inputs) {
  TORCH_CHECK_VALUE(activation || !backward, "backward needs an activation");
  if (!activation) return {};
  for (const Activation known :
       {Activation::relu, Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
    if (*activation == name_of(known)) {
      return {backward ? Op::backpropagate : Op::activate, known, keeps_inputs && !backward};
    }
  }
  TORCH_CHECK_VALUE(false, "there is no activation named '", *activation, "'");
}

Computed activation_pass(const Arguments& arguments, const Tensor& product) {
  const auto [op, activation, keeps_inputs] = arguments.epilogue;
  if (op == Op::linear) return {product};
  const char* form = activation == Activation::gelu_tanh ? "tanh" : "none";
  if (op == Op::activate) {
    return {activation == Activation::relu   ? product.relu()
            : activation == Activation::silu ? at::silu(product)
                                             : at::gelu(product, form),
            keeps_inputs ? product : Tensor()};
  }
  const Tensor& inputs = *arguments.c;
  return {activation == Activation::relu   ? at::threshold_backward(product, inputs, 0)
          : activation == Activation::silu ? at::silu_backward(product, inputs)
                                           : at::gelu_backward(product, inputs, form)};
}

Computed compute_in_two_steps(const Arguments& arguments) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const OptionalTensor added = arguments.epilogue.op == Op::activate ? arguments.c : std::nullopt;
  return activation_pass(arguments, gemm_op().call(arguments.a, arguments.b, added, 1, 1, {}, {},
                                                   arguments.kernel, arguments.split_k, {}));
}

}  // namespace cutlass_ops
