// A gate's derivative, where the product lacks a term of the gradient: that of an adapter's
// dropout.
#pragma once

#include "kernels/sm90/epilogues/dgate.cuh"
#include "spec/add_dgate.cuh"

namespace cutlass_ops::epilogues {

template <Activation kActivation>
struct AddDgate : spec::AddDgate {
  __device__ Out operator()(float accumulator, In in) const {
    const auto found = Dgate<kActivation>{}(accumulator + in.addend, {in.gate, in.up});
    return {found.dgate, found.dup};
  }
};

}  // namespace cutlass_ops::epilogues
