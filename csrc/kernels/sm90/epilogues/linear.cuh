// A plain product with a bias, which is cheaper from registers than as a c.
#pragma once

#include "spec/linear.cuh"

namespace cutlass_ops::epilogues {

struct Linear : spec::Linear {
  __device__ Out operator()(float accumulator, In) const { return {accumulator}; }
};

}  // namespace cutlass_ops::epilogues
