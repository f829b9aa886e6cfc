// An activation that does not run in a kernel's epilogue.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "binding/ops.h"

namespace cutlass_ops {

// `activation` is null for the linear epilogue.
Epilogue epilogue_named(OptionalName activation, bool backward, bool keeps_inputs);

// Finishes a call with ATen's pointwise kernels, from its unfused() product.
Computed activation_pass(const Arguments& arguments, const Tensor& product);

// The call as gemm and that pass, which autograd can follow.
Computed compute_in_two_steps(const Arguments& arguments);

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

}  // namespace cutlass_ops
