// activation(gate) * up.
#pragma once

#include "spec/gate.cuh"

namespace cutlass_ops::epilogues {

template <Activation kActivation>
struct Gate : spec::Gate {
  __device__ Out operator()(float gate, float up, In) const {
    return {activate<kActivation>(gate) * up, gate, up};
  }
};

}  // namespace cutlass_ops::epilogues
