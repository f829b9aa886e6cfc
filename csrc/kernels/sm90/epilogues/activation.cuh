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

template <Epilogue::Op kOp, class Visit>
__device__ __forceinline__ void with_functor(Activation activation, Visit visit) {
  if constexpr (Epilogue{kOp}.is_activation()) {
    if (activation == Activation::none) return visit(AddBias{});
  }
  with_activation(activation, [&](auto own) { visit(Activating<kOp, own>{}); });
}

}  // namespace cutlass_ops::sm90
