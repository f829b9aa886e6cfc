// The math for a column-major TF32 a. wgmma reads TF32 from shared memory only along K, so a goes
// through registers.
#pragma once

#include "cutlass_ops/detail/wgmma_math.cuh"

namespace cutlass_ops::sm90 {

template <class Math, int kTileK>
struct RegisterFed {
  static_assert(Math::kStrips == 1);

  template <class Ring, class Issued>
  __device__ __forceinline__ static void run(Ring& ring, int steps, int group, float* sums,
                                             Issued on_issued) {
    using Atom = typename detail::Atoms<Math::kWidth>::Tf32FromRegisters;
    constexpr int kDepth = Math::kDepth, kLine = 32;
    // A lane needs rows r and r + 8 at k and k + 4. The upper half of the warp reads its two values
    // of K in the other order, which avoids bank conflicts.
    const int lane = threadIdx.x % 32;
    const bool upper = lane >= 16;
    const int row = Math::first_row(group) + threadIdx.x / 32 % 4 * 16 + lane / 4;
    int offsets[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = lane % 4 + (i / 2 != upper) * 4;
      offsets[i] = (row / kLine * kTileK + k) * kLine + ((row + i % 2 * 8) % kLine ^ k * 4);
    }

    int step = 0;
#pragma unroll 1
    do {
      const auto stage = ring.take();
      uint32_t a[kTileK / kDepth][4];
#pragma unroll
      for (int turn = 0; turn < kTileK / kDepth; ++turn) {
        const auto* words = reinterpret_cast<const uint32_t*>(stage.data) + turn * kDepth * kLine;
        const uint32_t read[] = {words[offsets[0]], words[offsets[1]], words[offsets[2]],
                                 words[offsets[3]]};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a[turn][i] = upper ? read[i ^ 2] : read[i];
          cute::warpgroup_fence_operand(a[turn][i]);
        }
      }
      const typename Math::B b(stage.data + Math::A::kBytes, 0);
      cute::warpgroup_arrive();
#pragma unroll
      for (int turn = 0; turn < kTileK / kDepth; ++turn) {
        detail::wgmma<Atom>(sums, typename Math::Registers{}, step > 0 || turn > 0, a[turn][0],
                            a[turn][1], a[turn][2], a[turn][3], b.descriptor(0, turn * kDepth));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      ring.release(stage);
    } while (++step < steps);
    on_issued();
    Math::fence(sums);
  }
};

}  // namespace cutlass_ops::sm90
