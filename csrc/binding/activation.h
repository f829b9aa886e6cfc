// An activation that does not run in a kernel's epilogue.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "binding/ops.h"

namespace cutlass_ops {

Epilogue epilogue_of(Epilogue::Op op, std::string_view activation, bool keeps_inputs = false);

// An op must return a tensor for an output that is not kept.
inline Tensor kept_or_empty(const Tensor& kept, const Tensor& result) {
  return kept.defined() ? kept : result.new_empty_symint({result.sym_size(0), 0});
}

// Finishes a call with ATen's pointwise kernels, from its unfused() product. The caller
// finishes `exponentiate`.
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

template <auto kFused, auto kInTwoSteps>
void define_fused(torch::Library& library, const char* name, const std::string& signature) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name, c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(kFused));
  library.impl(name, c10::DispatchKey::Autograd,
               torch::CppFunction::makeFromBoxedFunction<unfuse_for_autograd<kInTwoSteps>>());
}

}  // namespace cutlass_ops
