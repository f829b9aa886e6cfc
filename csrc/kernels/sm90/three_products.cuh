// The math of tf32x3 for the cooperative kernel. wgmma drops the low 13 bits of a float32, so each
// stage serves as its own high part, and only the low parts are worked out.
#pragma once

#include "cute/tensor.hpp"
#include "cutlass/arch/barrier.h"

namespace cutlass_ops::sm90 {

template <class Collective>
struct ThreeProducts : Collective {
  using Pipeline = typename Collective::MainloopPipeline;
  using State = typename Collective::PipelineState;
  using LayoutA = typename Collective::SmemLayoutA;
  using LayoutB = typename Collective::SmemLayoutB;
  static constexpr int kThreads = 256;
  static constexpr int kVectorsOfA = cute::size<0>(LayoutA{}) * cute::size<1>(LayoutA{}) / 4;
  static constexpr int kVectorsOfB = cute::size<0>(LayoutB{}) * cute::size<1>(LayoutB{}) / 4;

  struct TensorStorage : Collective::TensorStorage {
    float4 low_a[2 * kVectorsOfA], low_b[2 * kVectorsOfB];
  };

  template <class Accumulators>
  __device__ __forceinline__ void mma(Pipeline pipeline, State state, Accumulators& sums, int steps,
                                      int thread, TensorStorage& storage,
                                      const typename Collective::Params&) {
    using cute::_;
    typename Collective::TiledMma mma;
    const auto own = mma.get_slice(__shfl_sync(~0u, thread / 128, 0) * 128);
    const auto stages_of = [](void* data, auto layout) {
      return cute::make_tensor(cute::make_smem_ptr(static_cast<cute::tfloat32_t*>(data)), layout);
    };
    const auto a_at = [&](void* data) {
      return own.make_fragment_A(own.partition_A(stages_of(data, LayoutA{})));
    };
    const auto b_at = [&](void* data) {
      return own.make_fragment_B(own.partition_B(stages_of(data, LayoutB{})));
    };
    const auto high_a = a_at(storage.smem_A.data()), low_a = a_at(storage.low_a);
    const auto high_b = b_at(storage.smem_B.data()), low_b = b_at(storage.low_b);

    State ahead = state;
    const auto split_next = [&](int turn) {
      pipeline.consumer_wait(ahead);
      split<kVectorsOfA>(storage.smem_A.data(), ahead.index(), storage.low_a, turn, thread);
      split<kVectorsOfB>(storage.smem_B.data(), ahead.index(), storage.low_b, turn, thread);
      cute::tma_store_fence();
      ++ahead;
    };

    // Tensor cores round sums toward zero, so each step starts afresh and CUDA cores add it up.
    auto part = cute::make_fragment_like(sums);
    cute::clear(sums);
    meet();
    split_next(0);
#pragma unroll 1
    for (int turn = 0; steps > 0; --steps, ++state, turn ^= 1) {
      meet();
      cute::warpgroup_fence_operand(part);
      cute::warpgroup_arrive();
      mma.accumulate_ = cute::GMMA::ScaleOut::Zero;
      const auto multiply = [&](const auto& a, int stage_a, const auto& b, int stage_b) {
#pragma unroll
        for (int k = 0; k < cute::size<2>(a); ++k) {
          cute::gemm(mma, a(_, _, k, stage_a), b(_, _, k, stage_b), part);
          mma.accumulate_ = cute::GMMA::ScaleOut::One;
        }
      };
      multiply(low_a, turn, high_b, state.index());
      multiply(high_a, state.index(), low_b, turn);
      multiply(high_a, state.index(), high_b, state.index());
      cute::warpgroup_commit_batch();
      if (steps > 1) split_next(turn ^ 1);
      cute::warpgroup_wait<0>();
      cute::warpgroup_fence_operand(part);
      pipeline.consumer_release(state);
#pragma unroll
      for (int i = 0; i < cute::size(sums); ++i) sums(i) += part(i);
    }
  }

  __device__ void mma_tail(Pipeline, State, int) {}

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

  template <int kVectors>
  __device__ __forceinline__ static void split(const void* stages, int stage, float4* lows,
                                               int turn, int thread) {
    float4 values[kVectors / kThreads];
#pragma unroll
    for (int i = 0; i < kVectors / kThreads; ++i) {
      values[i] = static_cast<const float4*>(stages)[stage * kVectors + i * kThreads + thread];
    }
#pragma unroll
    for (int i = 0; i < kVectors / kThreads; ++i) {
      const auto [x, y, z, w] = values[i];
      lows[turn * kVectors + i * kThreads + thread] = {low_part(x), low_part(y), low_part(z),
                                                       low_part(w)};
    }
  }
};

}  // namespace cutlass_ops::sm90
