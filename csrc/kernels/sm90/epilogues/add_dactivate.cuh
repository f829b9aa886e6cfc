// An activation's derivative, where the product lacks a term of the gradient: that of an adapter's
// dropout.
#pragma once

#include "spec/add_dactivate.cuh"

namespace cutlass_ops::epilogues {

template <Activation kActivation>
struct AddDactivate : spec::AddDactivate {
  __device__ Out operator()(float accumulator, In in) const {
    return {backpropagate<kActivation>(accumulator + in.addend, in.preactivation)};
  }
};

}  // namespace cutlass_ops::epilogues
