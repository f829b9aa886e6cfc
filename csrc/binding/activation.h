// An activation that does not run in a kernel's epilogue.
#pragma once

#include "binding/ops.h"

namespace cutlass_ops {

Epilogue epilogue_of(Epilogue::Op op, std::string_view activation, bool keeps_inputs = false);

// Finishes a call with ATen's pointwise kernels, from its unfused() product. The caller
// finishes `exponentiate`.
Computed activation_pass(const Arguments& arguments, const Tensor& product);

// The call as gemm and that pass, which autograd can follow.
Computed compute_in_two_steps(const Arguments& arguments);

}  // namespace cutlass_ops
