// An activation's derivative, where the product is the gradient of its result.
#pragma once

#include "spec/dactivate.cuh"

namespace cutlass_ops::epilogues {

template <Activation kActivation>
struct Dactivate : spec::Dactivate {
  __device__ Out operator()(float gradient, In in) const {
    return {backpropagate<kActivation>(gradient, in.preactivation)};
  }
};

}  // namespace cutlass_ops::epilogues
