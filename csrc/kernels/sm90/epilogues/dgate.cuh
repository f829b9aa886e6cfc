// A gate's derivative, where the product is the gradient of its result.
#pragma once

#include "spec/dgate.cuh"

namespace cutlass_ops::epilogues {

template <Activation kActivation>
struct Dgate : spec::Dgate {
  __device__ Out operator()(float gradient, In in) const {
    return {backpropagate<kActivation>(gradient * in.up, in.gate),
            gradient * activate<kActivation>(in.gate)};
  }
};

}  // namespace cutlass_ops::epilogues
