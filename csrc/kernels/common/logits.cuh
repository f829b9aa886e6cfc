// What the epilogue of `exponentiate` and the pass after it agree on.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/common/extras.h"

namespace cutlass_ops {

// Of one row of one tile, which holds 2^(logit - shift). The sum leaves out the target's term.
// A shift is whole, so a tile can be brought to another without rounding.
struct alignas(8) TileSum {
  float shift, sum;
};

// Turns sums into logits in base 2.
template <bool kCapped>
class Logits {
 public:
  __device__ explicit Logits(const Softmax& p)
      : scale_(p.scale * kLog2E * (kCapped ? 2 * inverse_cap(p) : 1)),
        cap_(p.cap * kLog2E),
        inverse_cap_(inverse_cap(p) / kLog2E) {}

  __device__ float operator()(float sum) const {
    return kCapped ? cap_ - 2 * cap_ * fast_inverse(1 + fast_exp2(sum * scale_)) : sum * scale_;
  }

  // The derivative of the cap, at its result.
  __device__ float slope(float logit) const {
    const float tanh = logit * inverse_cap_;
    return kCapped ? fmaxf(0, 1 - tanh * tanh) : 1;
  }

 private:
  __device__ static float inverse_cap(const Softmax& p) { return fast_inverse(p.cap); }

  const float scale_, cap_, inverse_cap_;
};

}  // namespace cutlass_ops
