// One warp's kWarpM x kWarpN sums on 16-bit tensor cores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/mma_sm75.hpp"
#include "cute/arch/mma_sm80.hpp"

namespace cutlass_ops::detail {

// Where mma.sync leaves the sums of a block's warps, whatever the type.
template <int kM, int kN, int kWarpM, int kWarpN>
struct WarpSums {
  static constexpr int kRows = kWarpM / 8, kCols = kWarpN / 4;
  static constexpr int kAcross = kN / kWarpN, kThreads = 32 * kM / kWarpM * kAcross;

  int thread;

  __device__ int top() const { return thread / 32 / kAcross * kWarpM; }
  __device__ int left() const { return thread / 32 % kAcross * kWarpN; }
  __device__ int row(int i) const { return top() + i * 8 + thread % 32 / 4; }
  __device__ int col(int j) const { return left() + j / 2 * 8 + thread % 4 * 2 + j % 2; }
};

template <class A, class B, int kWarpM, int kWarpN>
struct TensorMath : WarpSums<A::kExtent, B::kExtent, kWarpM, kWarpN> {
  using T = typename A::Element;
  static constexpr int kStep = 16;

  float sums[kWarpM / 8][kWarpN / 4] = {};

  struct Values {
    uint4 a[kWarpM / 16], b[kWarpN / 16];
  };

  __device__ __forceinline__ Values read(const T* stage_a, const T* stage_b, int k) const {
    const int low = this->thread / 8 % 2 * 8, high = this->thread / 16 % 2 * 8;
    Values values;
    read_operand<A>(stage_a, this->top() + low, k + high, values.a);
    read_operand<B>(stage_b, this->left() + high, k + low, values.b);
    return values;
  }

  __device__ __forceinline__ void multiply(const Values& values) {
#pragma unroll
    for (int i = 0; i < kWarpM / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpN / 16; ++j) {
        add(2 * i, 4 * j, values.a[i], values.b[j].x, values.b[j].y);
        add(2 * i, 4 * j + 2, values.a[i], values.b[j].z, values.b[j].w);
      }
    }
  }

 private:
  template <class Operand, int kCount>
  __device__ __forceinline__ void read_operand(const T* stage, int index, int k,
                                               uint4 (&values)[kCount]) const {
    using Load =
        std::conditional_t<Operand::kMajorK, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
    // A swizzle repeats every 8 rows, so whole groups of them are a plain distance away.
    const int own = this->thread & 7;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int first_row = Operand::kMajorK ? index + 16 * i : k;
      const int place = Operand::kMajorK ? k : index + 16 * i;
      const T* const source =
          stage + first_row * Operand::kPitch + Operand::stored_offset(own, place);
      Load::copy(*reinterpret_cast<const cute::uint128_t*>(source), values[i].x, values[i].y,
                 values[i].z, values[i].w);
    }
  }

  __device__ __forceinline__ void add(int i, int j, uint4 a, uint32_t b0, uint32_t b1) {
    float &w = sums[i][j], &x = sums[i][j + 1], &y = sums[i + 1][j], &z = sums[i + 1][j + 1];
#if __CUDA_ARCH__ >= 800
    using Mma = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    Mma::fma(w, x, y, z, a.x, a.y, a.z, a.w, b0, b1, w, x, y, z);
#else
    cute::SM75_16x8x8_F32F16F16F32_TN::fma(w, x, y, z, a.x, a.y, b0, w, x, y, z);
    cute::SM75_16x8x8_F32F16F16F32_TN::fma(w, x, y, z, a.z, a.w, b1, w, x, y, z);
#endif
  }
};

}  // namespace cutlass_ops::detail
