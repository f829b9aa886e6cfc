// A lane's part of a softmax's terms, in one row of a tile.
#pragma once

#include "kernels/common/cutlass_types.cuh"
#include "kernels/common/lanes.cuh"
#include "kernels/common/logits.cuh"
#include "kernels/sm90/epilogues/functor.cuh"

namespace cutlass_ops::epilogues {

__device__ __forceinline__ float row_max(float value) {
  return across_lanes<4>(value, [](float x, float y) { return fmaxf(x, y); });
}

__device__ __forceinline__ float row_sum(float value) {
  return across_lanes<4>(value, [](float x, float y) { return x + y; });
}

// A row's tiles agree on a shift without hearing of each other: it is the target's logit, unless
// that would overflow. float16 lacks the range for this, so there each tile takes its own.
template <Activation kCap>
class Terms {
  using ToLogits = Logits<kCap == Activation::tanh>;

 public:
  // Turns accumulators into logits, with -inf for the target and past n, and gives the highest.
  // look() comes before that masking, and is told whether the warp has anything to mask.
  template <class T, int kCount, class In, class Look>
  __device__ __forceinline__ float begin_row(float (&logits)[kCount], int first, int n, In in,
                                             Look look) {
    constexpr bool kWideRange = std::is_same_v<T, bf16>;
    constexpr float kHeadroom = kWideRange ? 48 : 14, kUnderTarget = kWideRange ? 0 : 64;
    constexpr float kLeastShift = -1e30f;
    const ToLogits to_logit(in.scale, in.cap);
#pragma unroll
    for (float& value : logits) value = to_logit(value);
    const int end = n - first, target = in.target - first;
    if (__any_sync(~0u, end < 4 * kCount || unsigned(target) < 4 * kCount)) {
      look(true);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (column_of(i) >= end || column_of(i) == target) logits[i] = -INFINITY;
      }
    } else {
      look(false);
    }
    // Four chains, since no other warp hides the latency of one.
    float most[4] = {logits[0], logits[1], logits[2], logits[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) most[i % 4] = fmaxf(most[i % 4], logits[i]);
    const float highest = row_max(fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3])));
    const float agreed = fmaxf(rintf(to_logit(in.target_accumulator)) - kUnderTarget, kLeastShift);
    shift_ = fmaxf(agreed, ceilf(highest) - kHeadroom);
    return highest;
  }

  __device__ float add(float logit) {
    const float term = fast_exp2(logit - shift_);
    sum_ += term;
    return term;
  }

  template <class In>
  __device__ static float slope(float logit, In in) {
    return ToLogits(in.scale, in.cap).slope(logit);
  }

  __device__ float shift() const { return shift_; }
  __device__ float sum() const { return row_sum(sum_); }

 private:
  float shift_, sum_ = 0;
};

}  // namespace cutlass_ops::epilogues
