// Turns a plan into launches.
#pragma once

#include "core/plan.h"
#include "kernels/common/launch.h"

namespace cutlass_ops {

// The memory and scalars of one call, as the caller named them, before any swap.
struct Call {
  void *a, *b, *c, *d;
  Extras extras;
  double alpha, beta;
  char* workspace;
  int device;
  cudaStream_t stream;
};

// The caller has already copied each scattered operand to its place in the workspace, and does an
// epilogue that is not fused.
cudaError_t execute(const Plan& plan, const Problem& problem, Call call);

// Generated from the menu, in the order of compiled_menu().
Launcher launcher_at(int index);

}  // namespace cutlass_ops
