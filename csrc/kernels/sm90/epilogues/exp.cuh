// The terms of a softmax, and their sum over each row of a tile. passes/softmax.cu finishes it.
#pragma once

#include "kernels/common/cutlass_types.cuh"
#include "kernels/common/lanes.cuh"
#include "kernels/common/logits.cuh"
#include "spec/exp.cuh"

namespace cutlass_ops::epilogues {

// A row's tiles agree on a shift without hearing of each other: it is the target's logit, unless
// that would overflow. float16 lacks the range for this, so there each tile takes its own.
template <Activation kCap>
class Exp : public spec::Exp {
  using ToLogits = Logits<kCap == Activation::tanh>;

 public:
  template <class T, int kCount>
  __device__ __forceinline__ void begin_row(float (&logits)[kCount], int first, int n, In in) {
    constexpr bool kWideRange = std::is_same_v<T, bf16>;
    constexpr float kHeadroom = kWideRange ? 48 : 14, kUnderTarget = kWideRange ? 0 : 64;
    constexpr float kLeastShift = -1e30f;
    const ToLogits to_logit(in.scale, in.cap);
#pragma unroll
    for (float& value : logits) value = to_logit(value);
    const int end = n - first, target = in.target - first;
    if (__any_sync(~0u, end < 4 * kCount || unsigned(target) < 4 * kCount)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (column_of(i) >= end || column_of(i) == target) logits[i] = -INFINITY;
      }
    }
    // Four chains, since no other warp hides the latency of one.
    float most[4] = {logits[0], logits[1], logits[2], logits[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) most[i % 4] = fmaxf(most[i % 4], logits[i]);
    const auto larger = [](float x, float y) { return fmaxf(x, y); };
    const float highest =
        across_lanes<4>(larger(larger(most[0], most[1]), larger(most[2], most[3])), larger);
    const float agreed = fmaxf(rintf(to_logit(in.target_accumulator)) - kUnderTarget, kLeastShift);
    shift_ = fmaxf(agreed, ceilf(highest) - kHeadroom);
  }

  __device__ Out operator()(float logit, In in) {
    const float term = fast_exp2(logit - shift_);
    sum_ += term;
    return {term * ToLogits(in.scale, in.cap).slope(logit)};
  }

  __device__ TileOut end_row() const {
    return {shift_, across_lanes<4>(sum_, [](float x, float y) { return x + y; })};
  }

 private:
  float shift_, sum_ = 0;
};

}  // namespace cutlass_ops::epilogues
