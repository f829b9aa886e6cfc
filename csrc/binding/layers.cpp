// The two products of a layer that can take its activation: linear's forward, and mlp's backward.
// cutlass_ops/_layers.py composes them, with derivatives that are fused too.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/library.h>

#include "binding/backends.h"
#include "binding/ops.h"

namespace cutlass_ops {
namespace {

Activation activation_named(std::string_view name) {
  if (name == "relu") return Activation::relu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  TORCH_CHECK_VALUE(name == "silu", "there is no activation named '", name, "'");
  return Activation::silu;
}

const char* approximation(Activation activation) {
  return activation == Activation::gelu_tanh ? "tanh" : "none";
}

Tensor plain_product(const Tensor& a, const Tensor& b, const OptionalTensor& c) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return gemm_op().call(a, b, c, 1, 1, {}, {}, {}, {}, {});
}

// activation(a @ b + bias) and, if they are to be kept, the activation's inputs.
template <bool kMayFuse>
std::tuple<Tensor, Tensor> activated(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                                     std::string_view name, int64_t keep_inputs) {
  const Activation activation = activation_named(name);
  std::optional<cuda::Fused> fused;
  if (kMayFuse && a.is_cuda()) {
    fused = cuda::gemm_fused({a, b, bias, 1, 1}, activation, Direction::forward, keep_inputs);
  }
  if (!fused) {
    const Tensor inputs = plain_product(a, b, bias);
    fused = {activation == Activation::relu   ? inputs.relu()
             : activation == Activation::silu ? at::silu(inputs)
                                              : at::gelu(inputs, approximation(activation)),
             inputs};
  }
  return {fused->result,
          keep_inputs ? fused->inputs : a.new_empty_symint({fused->result.sym_size(0), 0})};
}

// The gradient of an activation's inputs, where a @ b is that of its outputs.
template <bool kMayFuse>
Tensor backpropagated(const Tensor& a, const Tensor& b, const Tensor& inputs,
                      std::string_view name) {
  const Activation activation = activation_named(name);
  if (kMayFuse && a.is_cuda()) {
    const auto fused =
        cuda::gemm_fused({a, b, inputs, 1, 1}, activation, Direction::backward, false);
    if (fused) return fused->result;
  }
  const Tensor gradient = plain_product(a, b, std::nullopt);
  if (activation == Activation::relu) return at::threshold_backward(gradient, inputs, 0);
  if (activation == Activation::silu) return at::silu_backward(gradient, inputs);
  return at::gelu_backward(gradient, inputs, approximation(activation));
}

// An exported or traced graph calls the ops bare. Autograd can follow their two steps.
template <auto kUnfused>
void unfuse_for_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  if (has_derivatives(op, *stack)) {
    static const auto unfused = c10::KernelFunction::makeFromUnboxedRuntimeFunction(kUnfused);
    return unfused.callBoxed(op, keys, stack);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  library.set_python_module("cutlass_ops._fake");
  // keep_inputs is an int, because DTensor leaves a bool out of the key of its cached shapes.
  library.def(
      "_activated(Tensor a, Tensor b, Tensor? bias, str activation, int keep_inputs) -> "
      "(Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.def("_backpropagated(Tensor a, Tensor b, Tensor inputs, str activation) -> Tensor",
              {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(cutlass_ops, CompositeExplicitAutograd, library) {
  library.impl("_activated", TORCH_FN(activated<true>));
  library.impl("_backpropagated", TORCH_FN(backpropagated<true>));
}

TORCH_LIBRARY_IMPL(cutlass_ops, Autograd, library) {
  using torch::CppFunction;
  library.impl("_activated",
               CppFunction::makeFromBoxedFunction<unfuse_for_autograd<activated<false>>>());
  library.impl("_backpropagated",
               CppFunction::makeFromBoxedFunction<unfuse_for_autograd<backpropagated<false>>>());
}

}  // namespace cutlass_ops
