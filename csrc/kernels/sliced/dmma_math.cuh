// A warp's kWarpM x kWarpN sums by Hopper's 16 x 8 x 8 instruction, which CUTLASS's float64
// iterators cannot feed. float32 operands widen exactly, so they lose nothing to IEEE float32.
#pragma once

#include "cute/arch/mma_sm90.hpp"
#include "cutlass_ops/detail/tensor_math.cuh"

namespace cutlass_ops::sliced {

template <class A, class B, int kWarpM, int kWarpN>
struct DmmaMath : detail::WarpSums<A::kExtent, B::kExtent, kWarpM, kWarpN> {
  using T = typename A::Element;
  using DmmaMath::WarpSums::kCols;
  using DmmaMath::WarpSums::kRows;
  static constexpr int kStep = 8;

  double sums[kRows][kCols] = {};

  struct Values {
    T a[kRows / 2][4], b[kCols];
  };

  __device__ __forceinline__ Values read(const T* stage_a, const T* stage_b, int k) const {
    Values values;
#pragma unroll
    for (int j = 0; j < kCols; ++j)
      values.b[j] = value_at<B>(stage_b, this->left(), j / 2 * 8, k, j % 2 * 4);
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      values.a[i / 4][i % 4] =
          value_at<A>(stage_a, this->top(), i / 4 * 16 + i % 2 * 8, k, i / 2 % 2 * 4);
    }
    return values;
  }

  __device__ __forceinline__ void multiply(const Values& values) {
    const auto& b = values.b;
#pragma unroll
    for (int i = 0; i < kRows; i += 2) {
      const auto& a = values.a[i / 2];
#pragma unroll
      for (int turn = 0; turn < kCols; turn += 2) {
        // To and fro, so that one operand always stays the same.
        const int j = i / 2 % 2 ? kCols - 2 - turn : turn;
        double &w = sums[i][j], &x = sums[i][j + 1], &y = sums[i + 1][j], &z = sums[i + 1][j + 1];
        cute::SM90::MMA_16x8x8_F64F64F64F64_TN::fma(w, x, y, z, a[0], a[1], a[2], a[3], b[j],
                                                    b[j + 1], w, x, y, z);
      }
    }
  }

 private:
  // This lane's of the 8 x 4 values that lie `further` and `deeper` than (first, k). Those two are
  // constants, of which all that a swizzle leaves alone becomes the offset of the instruction.
  template <class Operand>
  __device__ __forceinline__ T value_at(const T* stage, int first, int further, int k,
                                        int deeper) const {
    const int lane = unsigned(this->thread) % 32;
    if constexpr (Operand::kSwizzled && Operand::kMajorK) {
      k += deeper, deeper = 0;
    } else if constexpr (Operand::kSwizzled) {
      first += further % 16, further -= further % 16;
    }
    return (stage +
            Operand::offset(first + lane / 4, k + lane % 4))[Operand::offset(further, deeper)];
  }
};

}  // namespace cutlass_ops::sliced
