// alpha * sum + beta * c.
#pragma once

#include "kernels/common/output.cuh"
#include "kernels/sm90/epilogues/functor.cuh"

namespace cutlass_ops::sm90 {

struct Scale : Functor {
  float alpha;
  __device__ float combine(float sum, float) const { return alpha * sum; }
};

struct ScaleAndAdd : Functor {
  static constexpr Input kInput = Input::per_element;
  float alpha, beta;
  __device__ float combine(float sum, float c) const { return plus_c(alpha * sum, beta, c); }
};

struct AddBias : Functor {
  static constexpr Input kInput = Input::per_column;
  __device__ float combine(float sum, float bias) const { return sum + bias; }
};

}  // namespace cutlass_ops::sm90
