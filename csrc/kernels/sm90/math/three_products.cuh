// The math of tf32x3 for the cooperative kernel. wgmma drops the low 13 bits of a float32, so each
// stage serves as its own high part, and only the low parts are worked out.
#pragma once

#include "cutlass_ops/detail/wgmma_math.cuh"

namespace cutlass_ops::sm90 {

template <class Math>
class ThreeProducts {
  static constexpr int kThreads = 256, kStageBytes = Math::A::kBytes + Math::B::kBytes;
  static constexpr int kSums = Math::kStrips * Math::kWidth / 2;

 public:
  // `lows` has room for two stages.
  template <class Ring>
  __device__ __forceinline__ static void run(Ring& ring, int steps, int group, float* sums,
                                             char* lows) {
    const auto split_next = [&](int turn) {
      const auto stage = ring.take();
      split(stage.data, lows + turn * kStageBytes);
      cute::tma_store_fence();
      return stage;
    };

    // Tensor cores round sums toward zero, so each step starts afresh and CUDA cores add it up.
    float part[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = 0;
    meet();
    auto next = split_next(0);
#pragma unroll 1
    for (int turn = 0; steps > 0; --steps, turn ^= 1) {
      const auto high = next;
      const char* const low = lows + turn * kStageBytes;
      meet();
      Math::fence(part);
      cute::warpgroup_arrive();
      Math::issue(low, high.data, group, part, false);
      Math::issue(high.data, low, group, part, true);
      Math::issue(high.data, high.data, group, part, true);
      cute::warpgroup_commit_batch();
      if (steps > 1) next = split_next(turn ^ 1);
      cute::warpgroup_wait<0>();
      Math::fence(part);
      ring.release(high);
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] += part[i];
    }
  }

 private:
  __device__ static void meet() {
    cutlass::arch::NamedBarrier::sync(kThreads,
                                      cutlass::arch::ReservedNamedBarriers::TransformBarrier);
  }

  // With half a unit of TF32 added, so that wgmma's truncation rounds it to nearest.
  __device__ static float low_part(float value) {
    const float low = value - __uint_as_float(__float_as_uint(value) & 0xffffe000);
    return __uint_as_float(__float_as_uint(low) + 0x1000);
  }

  __device__ __forceinline__ static void split(const char* stage, char* low) {
    constexpr int kVectors = kStageBytes / sizeof(float4) / kThreads;
    const int thread = threadIdx.x % kThreads;
    float4 values[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      values[i] = reinterpret_cast<const float4*>(stage)[i * kThreads + thread];
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto [x, y, z, w] = values[i];
      reinterpret_cast<float4*>(low)[i * kThreads + thread] = {low_part(x), low_part(y),
                                                               low_part(z), low_part(w)};
    }
  }
};

}  // namespace cutlass_ops::sm90
