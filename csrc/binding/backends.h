// Computes a call whose arguments are checked.
#pragma once

#include "binding/arguments.h"

namespace cutlass_ops {

namespace cpu {

Tensor gemm(const Arguments& arguments);

}  // namespace cpu

// In a build with no kernels, each of these throws an error that says so.
namespace cuda {

Tensor gemm(const Arguments& arguments, at::IntArrayRef shape);

// A given `plan` must be one of candidates() for the problem of these very arguments.
void gemm_into(const Arguments& arguments, const Tensor& out, const Plan* plan = nullptr);

// For the benchmark alone.
Tensor wmma_baseline(const Arguments& arguments);

const Device& device_at(int index);

}  // namespace cuda

}  // namespace cutlass_ops
