// Adds the residual, and does all of the RMS norm after it but the scaling of each row.
#pragma once

#include "spec/add_norm.cuh"

namespace cutlass_ops::epilogues {

struct AddNorm : spec::AddNorm {
  __device__ Out operator()(float accumulator, In in) const {
    const float stream = accumulator + in.residual;
    return {stream, stream * in.gain, stream * stream};
  }
};

}  // namespace cutlass_ops::epilogues
