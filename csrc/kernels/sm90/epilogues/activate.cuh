// An activation.
#pragma once

#include "spec/activate.cuh"

namespace cutlass_ops::epilogues {

template <Activation kActivation>
struct Activate : spec::Activate {
  __device__ Out operator()(float preactivation, In) const {
    return {activate<kActivation>(preactivation), preactivation};
  }
};

}  // namespace cutlass_ops::epilogues
