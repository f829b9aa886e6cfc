// Activations and their derivatives, accurate to well under a rounding of a 16-bit result.
#pragma once

#include <type_traits>

#include "core/epilogue.h"

namespace cutlass_ops {

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each smooth activation is x * factor(x). `slope` is the factor's derivative.
struct Factor {
  float value, slope;
};

template <Activation kActivation>
__device__ __forceinline__ Factor factor(float x) {
  if constexpr (kActivation == Activation::gelu) {
    // The logarithm of the normal distribution's tail, fitted so that GELU and its derivative are
    // off by under a tenth of a rounding of float16.
    const float a = fabsf(x);
    const float tail = fast_exp2(
        -1.00005124f +
        a * (-1.15041427f + a * (-0.461054235f + a * (-0.0507317956f +
                                                      a * (0.00663100809f - a * 4.09467879e-4f)))));
    return {x < 0 ? tail : 1 - tail, fast_exp2(x * x * (-0.5f * kLog2E) - 1.32574806f)};
  } else {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u, which has no cancellation for negative x.
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    constexpr bool kSilu = kActivation == Activation::silu;
    const float exponent = x * (kSilu ? -kLog2E : -kLog2E * kLinear - kLog2E * kCubic * (x * x));
    const float sigmoid = fast_inverse(1 + fast_exp2(exponent));
    return {sigmoid, (sigmoid - sigmoid * sigmoid) * (kSilu ? 1 : kLinear + 3 * kCubic * (x * x))};
  }
}

template <Activation kActivation>
__device__ __forceinline__ float activate(float x) {
  if constexpr (kActivation == Activation::relu) {
    return x <= 0 ? 0 : x;  // keeps NaN
  } else {
    return x * factor<kActivation>(x).value;
  }
}

// The gradient of the activation's input x, from that of its output.
template <Activation kActivation>
__device__ __forceinline__ float backpropagate(float gradient, float x) {
  if constexpr (kActivation == Activation::relu) {
    return x <= 0 ? 0 : gradient;
  } else {
    const auto [value, slope] = factor<kActivation>(x);
    return gradient * (value + x * slope);
  }
}

template <Activation kFirst, Activation... kOthers>
struct ActivationList {
  // With it as a constant, so that each has straight code of its own. It must be on the list.
  template <class Visit>
  __device__ __forceinline__ static void with(Activation activation, Visit visit) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (activation != kFirst) return ActivationList<kOthers...>::with(activation, visit);
    }
    visit(std::integral_constant<Activation, kFirst>{});
  }
};

}  // namespace cutlass_ops
