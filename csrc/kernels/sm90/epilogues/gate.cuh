// f(gate) * up, and its derivative.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/sm90/epilogues/functor.cuh"

namespace cutlass_ops::sm90 {

template <Activation kActivation>
struct Activating<Epilogue::Op::gate, kActivation> : Functor {
  static constexpr int kParts = 2;
  static constexpr bool kKeepsCombined = true;
  __device__ float finish(float gate, float up) const { return activate<kActivation>(gate) * up; }
};

template <Activation kActivation>
struct Activating<Epilogue::Op::backpropagate_gate, kActivation> : Functor {
  static constexpr Input kInput = Input::per_element;
  static constexpr int kParts = 2;
  __device__ float2 combine(float gradient, float gate, float up) const {
    return {backpropagate<kActivation>(gradient * up, gate),
            gradient * activate<kActivation>(gate)};
  }
};

}  // namespace cutlass_ops::sm90
