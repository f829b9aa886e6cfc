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

// A Dropout, with its seed.
class Mask {
 public:
  __device__ Mask(uint64_t seed, const Dropout& dropout)
      : seed_(seed), mask_(dropout.mask), carry_((kDropAll - dropout.threshold) * 0x10001) {}

  __device__ __forceinline__ Draws draws(uint32_t row, uint32_t col) const {
    // From a 64-bit product, nvcc makes one more instruction for each.
    return draw(seed_, mask_, row, col,
                [](uint32_t x, uint32_t y) { return Product{x * y, __umulhi(x, y)}; });
  }

  // The sum carries into the top bit of each half that is kept, which prmt spreads over that half.
  __device__ __forceinline__ void apply(Words& run, uint32_t row, uint32_t col) const {
    const Draws own = draws(row, col);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t kept;
      asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(kept) : "r"((own.pairs[i] & 0x7fff7fff) + carry_));
      run.values[i] &= kept;
    }
  }

 private:
  const uint64_t seed_;
  const uint32_t mask_, carry_;
};

}  // namespace cutlass_ops
