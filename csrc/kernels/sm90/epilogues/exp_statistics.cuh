// As `exp`, with what gives a row's entropy, its mean logit and whether its target comes first.
#pragma once

#include "kernels/sm90/epilogues/terms.cuh"
#include "spec/exp_statistics.cuh"

namespace cutlass_ops::epilogues {

template <Activation kCap>
class ExpStatistics : public spec::ExpStatistics {
 public:
  // The rival is the highest logit but the target's. One before the target counts as a little
  // higher, so that it wins a tie, as in argmax.
  template <class T, int kCount>
  __device__ __forceinline__ void begin_row(float (&logits)[kCount], int first, int n, In in) {
    const int end = n - first, target = in.target - first;
    float totals[4] = {}, before = -INFINITY;
    const auto look = [&](bool masks) __attribute__((always_inline)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (!masks || column_of(i) < end) totals[i % 4] += logits[i];
        if (masks && column_of(i) < target) before = fmaxf(before, logits[i]);
      }
      if (masks) before = row_max(before);
    };
    const float highest = terms_.template begin_row<T>(logits, first, n, in, look);
    // By the tile's first column, which all four lanes agree on.
    if (in.target - first / 8 * 8 >= 4 * kCount) before = highest;
    rival_ = fmaxf(highest, before + fmaxf(fabsf(before) * 0x1p-23f, 1e-30f));
    total_ = (totals[0] + totals[1]) + (totals[2] + totals[3]);
  }

  // From the rival, all of the moment's parts have one sign, so nothing cancels.
  __device__ Out operator()(float logit, In in) {
    const float term = terms_.add(logit);
    moment_ += term * fminf(rival_ - logit, kFarthest);
    // The moment is never negative. Asking at each subtile's end keeps ptxas from putting its sum
    // off until after the store, which would spill the logits.
    return {++count_ % kOfSubtile == 0 && moment_ < 0 ? 0 : term * terms_.slope(logit, in)};
  }

  __device__ TileOut end_row() const {
    return {terms_.shift(), terms_.sum(), rival_, row_sum(moment_), row_sum(total_)};
  }

 private:
  static constexpr int kOfSubtile = 16;  // a lane's values in one row

  Terms<kCap> terms_;
  float rival_, total_, moment_ = 0;
  int count_ = 0;
};

}  // namespace cutlass_ops::epilogues
