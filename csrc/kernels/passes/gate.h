// A gate of any form, or an activation, where no epilogue computes it.
#pragma once

#include "kernels/common/launch.h"

namespace cutlass_ops {

// Where the gate's and up's values lie in a row of preactivations.
enum class GateLayout { halves, interleaved, no_gate };

// As `Gate` in cutlass_ops/_ops/gate.py. The matrices are 16-bit, with rows of whole vectors.
struct GateJob {
  View preactivations, result;
  View grad;  // of the hidden values. With it, the result is the gradient of the preactivations
  int64_t rows;
  int hidden;
  GateLayout layout;
  Activation activation;
  bool squares;  // the activation's result
  float gate_limit, up_limit, alpha, up_offset;
  bool cuts_at_a_limit;  // the gradient of a value that equals it
};

cudaError_t apply_gate(const GateJob& job, int device, cudaStream_t stream);

}  // namespace cutlass_ops
