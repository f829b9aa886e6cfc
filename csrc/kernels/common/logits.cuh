// What the epilogue `exp` and the pass after it agree on. A row of a tile holds 2^(logit - shift),
// and its sum leaves out the target's term. A shift is whole, so a tile can be brought to another
// without rounding.
#pragma once

#include "kernels/common/activation.cuh"

namespace cutlass_ops {

// A logit that is further under another has no probability. The limit keeps 0 * inf out of sums.
constexpr float kFarthest = 256;

// Turns accumulators into logits in base 2.
template <bool kCapped>
class Logits {
 public:
  __device__ Logits(float scale, float cap)
      : scale_(scale * kLog2E * (kCapped ? 2 * fast_inverse(cap) : 1)),
        cap_(cap * kLog2E),
        inverse_cap_(fast_inverse(cap) * (1 / kLog2E)) {}

  __device__ float operator()(float sum) const {
    return kCapped ? cap_ - 2 * cap_ * fast_inverse(1 + fast_exp2(sum * scale_)) : sum * scale_;
  }

  // The derivative of the cap, at its result.
  __device__ float slope(float logit) const {
    const float tanh = logit * inverse_cap_;
    return kCapped ? fmaxf(0, 1 - tanh * tanh) : 1;
  }

 private:
  const float scale_, cap_, inverse_cap_;
};

}  // namespace cutlass_ops
