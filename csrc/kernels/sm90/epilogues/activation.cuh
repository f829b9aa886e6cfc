// An activation and its derivative.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/sm90/epilogues/linear.cuh"

namespace cutlass_ops::sm90 {

template <Activation kActivation>
struct Activating<Epilogue::Op::activate, kActivation> : AddBias {
  static constexpr bool kKeepsCombined = true;
  __device__ float finish(float input) const { return activate<kActivation>(input); }
};

template <Activation kActivation>
struct Activating<Epilogue::Op::backpropagate, kActivation> : Functor {
  static constexpr Input kInput = Input::per_element;
  __device__ float combine(float gradient, float input) const {
    return backpropagate<kActivation>(gradient, input);
  }
};

// A store must end within the next tile's main loop, so each activation has straight code of its
// own.
template <Epilogue::Op kOp, class Visit>
__device__ __forceinline__ void with_functor(Activation activation, Visit visit) {
  if constexpr (Epilogue{kOp}.is_activation()) {
    if (activation == Activation::none) return visit(AddBias{});
  }
  if (activation == Activation::relu) {
    visit(Activating<kOp, Activation::relu>{});
  } else if (activation == Activation::gelu) {
    visit(Activating<kOp, Activation::gelu>{});
  } else if (activation == Activation::gelu_tanh) {
    visit(Activating<kOp, Activation::gelu_tanh>{});
  } else {
    visit(Activating<kOp, Activation::silu>{});
  }
}

}  // namespace cutlass_ops::sm90
