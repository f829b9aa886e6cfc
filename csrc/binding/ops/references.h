// The epilogues in ATen's steps, which autograd can follow. They serve the CPU, plans that are not
// fused, and second derivatives.
#pragma once

#include "binding/call/arguments.h"

namespace cutlass_ops {

// The outputs that the call stores. The accumulators include the bias.
Tensors apply_reference(const Epilogue& epilogue, at::TensorList accumulators,
                        at::TensorList inputs, at::ArrayRef<double> scalars);

}  // namespace cutlass_ops
