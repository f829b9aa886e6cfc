// The main loop of a block whose threads both copy and multiply.
#pragma once

#include "cutlass_ops/detail/operand.cuh"

namespace cutlass_ops::detail {

// Adds `k_extent` values of K to `math`. Of each stage, this thread takes kWarpK from `own_start`.
template <int kStages, int kWarpK, class A, class B, class Math>
__device__ __forceinline__ void accumulate(A& a, B& b, Math& math, typename A::Element* stages,
                                           int k_extent, int own_start) {
  constexpr int kStageElements = A::kElements + B::kElements, kSteps = kWarpK / Math::kStep;
  int filled = 0;
  const auto next = [](int stage) { return stage + 1 == kStages ? 0 : stage + 1; };
  const auto close_stage = [&] {
    close_copy_group();
    filled = next(filled);
  };
  const auto load = [&](int k) {
    if (k < k_extent) {
      a.load_async(stages + filled * kStageElements, k_extent - k);
      b.load_async(stages + filled * kStageElements + A::kElements, k_extent - k);
    }
    close_stage();
  };
  const auto read = [&](int stage, int step) {
    const auto* start = stages + stage * kStageElements;
    return math.read(start, start + A::kElements, own_start + step * Math::kStep);
  };
  const auto await_stage = [] {
    wait_for_copies<kStages - 2>();
    __syncthreads();
  };

  for (int stage = 0; stage < kStages - 1; ++stage) load(stage * A::kTileK);
  // Reading a step ahead keeps the math running through each barrier.
  await_stage();
  auto values = read(0, 0);
  int stage = 0;
  const auto multiply_stage = [&](auto load_at) {
#pragma unroll
    for (int step = 1; step <= kSteps; ++step) {
      load_at(step);
      if (step == kSteps) {
        await_stage();
        stage = next(stage);
      }
      const auto ahead = read(stage, step % kSteps);
      math.multiply(values);
      values = ahead;
    }
  };

  // While copies need no checks, they have no branches and can slip in between the products.
  constexpr int kLead = (kStages - 1) * A::kTileK, kParts = kSteps > 1 ? kSteps - 1 : 1;
  int k = 0;
#pragma unroll 1
  for (const int end = a.is_whole() && b.is_whole() ? k_extent - kLead : 0; k + A::kTileK <= end;
       k += A::kTileK) {
    multiply_stage([&](int step) {
      if (step > kParts) return;
      a.load_whole_async(stages + filled * kStageElements, step - 1, kParts);
      b.load_whole_async(stages + filled * kStageElements + A::kElements, step - 1, kParts);
      if (step == kParts) close_stage();
    });
  }
#pragma unroll 1
  for (; k < k_extent; k += A::kTileK) {
    multiply_stage([&](int step) {
      if (step == (kSteps > 1 ? 2 : 1)) load(k + kLead);
    });
  }
}

}  // namespace cutlass_ops::detail
