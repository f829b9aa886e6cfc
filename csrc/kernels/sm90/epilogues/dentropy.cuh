// p * (weight + log_weight * log2 p): the gradient of a row's log-probability and entropy, but for
// the target's own term.
#pragma once

#include "kernels/common/logits.cuh"
#include "spec/dentropy.cuh"

namespace cutlass_ops::epilogues {

template <Activation kCap>
struct Dentropy : spec::Dentropy {
  __device__ Out operator()(float accumulator, In in) const {
    const Logits<kCap == Activation::tanh> logits(in.scale, in.cap);
    const float logit = logits(accumulator);
    const float log = fminf(fmaxf(logit - in.log_total, -kFarthest), 0);
    return {fast_exp2(log) * (in.weight + in.log_weight * log) * logits.slope(logit)};
  }
};

}  // namespace cutlass_ops::epilogues
