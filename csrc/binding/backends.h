// Computes a call whose arguments are checked.
#pragma once

#include "binding/arguments.h"

namespace cutlass_ops {

namespace cpu {

Tensor gemm(const Arguments& arguments);

}  // namespace cpu

// In a build with no kernels, each of these throws an error that says so.
namespace cuda {

Tensor empty_result(const Arguments& arguments, at::IntArrayRef shape);

// Returns the kernel that ran, if any. A given `plan` must be one of candidates() for the problem
// of these very arguments.
const Kernel* gemm_into(const Arguments& arguments, const Tensor& out, const Plan* plan = nullptr);

struct Fused {
  Tensor result, inputs;
};

// The product with an activation in its epilogue (see Fusion), unless no kernel fits or it would be
// slower than two steps. The arguments need not be checked.
std::optional<Fused> gemm_fused(const Arguments& arguments, Activation activation,
                                Direction direction, bool keep_inputs);

const Device& whole_device(int index);

// What the current stream may use of that GPU, which is less in a green context or when SMs are
// reserved.
const Device& current_share(int index);

// These two are for timing alone. See kernels/timing/wmma_baseline.h and kernels/timing/hold_sms.h.
Tensor wmma_baseline(const Arguments& arguments);
void hold_sms(int count, const Tensor& signals, double most_seconds);

}  // namespace cuda

}  // namespace cutlass_ops
