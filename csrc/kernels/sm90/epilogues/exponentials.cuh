// The terms of a softmax, and their sum over each row of a tile. passes/softmax.cu finishes it.
#pragma once

#include "kernels/common/lanes.cuh"
#include "kernels/common/logits.cuh"
#include "kernels/common/subtile.cuh"
#include "kernels/sm90/epilogues/functor.cuh"

namespace cutlass_ops::sm90 {

// A row's tiles agree on a shift without hearing of each other: it is the target's logit, unless
// that would overflow. float16 lacks the range for this, so there each tile takes its own.
template <class T, bool kCapped>
class Exponentials : public Functor {
  static constexpr bool kWideRange = std::is_same_v<T, bf16>;
  static constexpr float kHeadroom = kWideRange ? 48 : 14, kUnderTarget = kWideRange ? 0 : 64;
  static constexpr float kLeastShift = -1e30f;

 public:
  static constexpr Input kInput = Input::per_column;
  static constexpr bool kHasRowState = true;

  // `sums` are those of this column of tiles.
  __device__ Exponentials(const Softmax& p, TileSum* sums, int n)
      : p_(p), logits_(p), sums_(sums), n_(n) {}

  __device__ float combine(float sum, float bias) const { return logits_(sum + bias); }

  template <int kCount>
  __device__ __forceinline__ void begin_rows(const Subtile<T>& first, float (&logits)[kCount]) {
    const int own_col = first.col + first.lane % 4 * 2, end = n_ - own_col;
    int target[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int r = first.lane / 4 + 8 * half;
      const bool inside = r < first.rows;
      target[half] = inside ? p_.targets[first.row + r] - own_col : -1;
      shift_[half] = inside ? p_.target_sums[first.row + r] : 0;
      sum_[half] = 0;
    }
    const bool masks =
        end < 2 * kCount || min(unsigned(target[0]), unsigned(target[1])) < 2 * kCount;
    if (__any_sync(~0u, masks)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int col = i / 4 * 8 + i % 2;
        if (col >= end || col == target[half_of(i)]) logits[i] = -INFINITY;
      }
    }
    float most[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount; ++i) most[half_of(i)] = fmaxf(most[half_of(i)], logits[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float highest =
          across_lanes<4>(most[half], [](float x, float y) { return fmaxf(x, y); });
      const float agreed = fmaxf(rintf(logits_(shift_[half])) - kUnderTarget, kLeastShift);
      shift_[half] = fmaxf(agreed, ceilf(highest) - kHeadroom);
    }
  }

  __device__ float finish_in_row(float logit, int half) {
    const float term = fast_exp2(logit - shift_[half]);
    sum_[half] += term;
    return term * logits_.slope(logit);
  }

  __device__ __forceinline__ void end_rows(const Subtile<T>& first) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = across_lanes<4>(sum_[half], [](float x, float y) { return x + y; });
      const int r = first.lane / 4 + 8 * half;
      if (first.lane % 4 == 0 && r < first.rows && first.cols > 0) {
        sums_[first.row + r] = {shift_[half], sum};
      }
    }
  }

 private:
  const Softmax& p_;
  const Logits<kCapped> logits_;
  TileSum* const sums_;
  const int n_;
  float shift_[2], sum_[2];
};

}  // namespace cutlass_ops::sm90
