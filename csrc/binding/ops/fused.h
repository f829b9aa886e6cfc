// What the ops with a fused activation share.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "binding/activation.h"

namespace cutlass_ops {

// An op must return a tensor for an output that is not kept.
inline Tensor kept_or_empty(const Tensor& kept, const Tensor& result) {
  return kept.defined() ? kept : result.new_empty_symint({result.sym_size(0), 0});
}

// The Autograd kernel of an op that an exported or traced graph calls bare.
template <auto kInTwoSteps>
void unfuse_for_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  if (has_derivatives(op, *stack)) {
    static const auto steps = c10::KernelFunction::makeFromUnboxedRuntimeFunction(kInTwoSteps);
    return steps.callBoxed(op, keys, stack);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

template <auto kFused, auto kInTwoSteps>
void define_fused(torch::Library& library, const char* name, const std::string& signature) {
  define_op(library, name, signature, TORCH_FN(kFused),
            torch::CppFunction::makeFromBoxedFunction<unfuse_for_autograd<kInTwoSteps>>());
}

}  // namespace cutlass_ops
