// A product with segments or an epilogue.
#pragma once

#include "binding/call/arguments.h"

namespace cutlass_ops {

// As plain products and the epilogue's reference, which autograd can follow. `done` has the first
// accumulator, if that is computed already.
Tensors compute_in_steps(const Arguments& arguments, Tensors done = {});

}  // namespace cutlass_ops
