// What the adapters' passes share: mma on runs of eight 16-bit values, and dropout on those.
//
// Lane 4 * g + q of a warp holds run q of row g of an 8 x 32 matrix. Word w of all lanes is then an
// operand of mma with the columns 8 * q + 2 * w and the next. A sum does not mind that order, and a
// result comes out in runs again.
#pragma once

#include "core/dropout.h"
#include "cute/arch/mma_sm80.hpp"
#include "kernels/common/output.cuh"
#include "kernels/passes/adapters.h"

namespace cutlass_ops {

using Words = Vector<uint32_t, 4>;

// sums += a (16 x 16) @ b (16 x 8)
template <class T>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const Words& a, uint32_t b0,
                                             uint32_t b1) {
  using Atom = std::conditional_t<std::is_same_v<T, f16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Atom::fma(sums[0], sums[1], sums[2], sums[3], a.values[0], a.values[1], a.values[2], a.values[3],
            b0, b1, sums[0], sums[1], sums[2], sums[3]);
}

// Of the 8 x 8 matrix that the warp holds in one word.
__device__ __forceinline__ uint32_t transposed(uint32_t word) {
#if __CUDA_ARCH__ >= 750
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
#endif
  return word;
}

// A Dropout, with its seed loaded.
class Mask {
 public:
  __device__ explicit Mask(const Dropout& dropout)
      : seed_(dropout.threshold ? *dropout.seed : 0),
        mask_(dropout.mask),
        carry_((kDropAll - dropout.threshold) * 0x10001) {}

  __device__ bool drops() const { return carry_ != kDropAll * 0x10001; }

  // All ones in each half of a word that is kept. The sum carries into a half's top bit, which prmt
  // spreads.
  __device__ __forceinline__ Words of_run(uint32_t row, uint32_t col) const {
    const Draws draws = draw(seed_, mask_, row, col);
    Words kept;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("prmt.b32 %0, %1, 0, 0xbb99;"
          : "=r"(kept.values[i])
          : "r"((draws.pairs[i] & 0x7fff7fff) + carry_));
    }
    return kept;
  }

  __device__ __forceinline__ void apply(Words& run, uint32_t row, uint32_t col) const {
    const Words kept = of_run(row, col);
#pragma unroll
    for (int i = 0; i < 4; ++i) run.values[i] &= kept.values[i];
  }

 private:
  const uint64_t seed_;
  const uint32_t mask_, carry_;
};

// Calls visit() with the view's pointer, as that of its dtype.
template <class Visit>
__device__ __forceinline__ void with_pointer(const View& view, Visit visit) {
  view.dtype == DType::f32   ? visit(static_cast<f32*>(view.data))
  : view.dtype == DType::f16 ? visit(static_cast<f16*>(view.data))
                             : visit(static_cast<bf16*>(view.data));
}

}  // namespace cutlass_ops
