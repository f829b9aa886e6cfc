// CUTLASS's wgmma main loop, for stages that TmaOperand fills.
#pragma once

// Narrow includes: the umbrella headers bring in every later architecture too.
// clang-format off
#include "cute/tensor.hpp"
#include "cute/atom/mma_atom.hpp"
#include "cutlass/gemm/collective/builders/sm90_gmma_builder.inl"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_rs_warpspecialized.hpp"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp"
// clang-format on

#include "cutlass_ops/detail/cutlass_element.cuh"
#include "cutlass_ops/detail/tma_operand.cuh"

namespace cutlass_ops::detail {

// The math of one warp group, or of two that are stacked along M.
template <class T, int kM, int kN, int kK, bool kMajorKOfA, bool kMajorKOfB, int kStages,
          int kGroups>
using WgmmaMath = typename cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, CutlassElement<T>,
    std::conditional_t<kMajorKOfA, cutlass::layout::RowMajor, cutlass::layout::ColumnMajor>,
    16 / sizeof(T), CutlassElement<T>,
    std::conditional_t<kMajorKOfB, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>,
    16 / sizeof(T), float, cute::Shape<cute::Int<kM>, cute::Int<kN>, cute::Int<kK>>,
    cute::Shape<cute::_1, cute::_1, cute::_1>,
    // The register-fed builder takes no stage count, only the room left for stages.
    cutlass::gemm::collective::StageCountAutoCarveout<
        cutlass::gemm::collective::detail::sm90_smem_capacity_bytes - 1024 -
        kStages*(kM + kN) * kK* int(sizeof(T))>,
    std::conditional_t<kGroups == 1, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                       cutlass::gemm::KernelTmaWarpSpecializedCooperative>>::CollectiveOp;

// The pipeline of stages between one loading warp, which must be the first of a warp group, and the
// warp groups of `Math`. Every thread of the cluster builds it, before they synchronize.
template <class Math, class ClusterShape>
__device__ __forceinline__ typename Math::MainloopPipeline stage_pipeline(
    typename Math::MainloopPipeline::SharedStorage& barriers, uint32_t stage_bytes, bool loads,
    ClusterShape cluster) {
  using Pipeline = typename Math::MainloopPipeline;
  typename Pipeline::Params params;
  params.transaction_bytes = stage_bytes;
  params.role = loads ? Pipeline::ThreadCategory::Producer : Pipeline::ThreadCategory::Consumer;
  params.is_leader = threadIdx.x % 128 == 0;
  params.num_consumers = cute::size(typename Math::TiledMma{});
  return Pipeline(barriers, params, cluster);
}

// Has one lane call load(stage, barrier) once the next stage is free. The whole warp runs the loop
// around it, which keeps its values in uniform registers.
template <class Pipeline, class State, class Load>
__device__ __forceinline__ void fill_stage(Pipeline& pipeline, State& state, Load load) {
  pipeline.producer_acquire(state);
  __syncwarp();
  if (cute::elect_one_sync()) load(state.index(), pipeline.producer_get_barrier(state));
  ++state;
}

// Multiplies the next `steps` stages into `sums`. on_issued() runs before the last wgmma is
// awaited.
template <class Math, class State, class Sums, class Issued>
__device__ __forceinline__ void multiply_stages(typename Math::MainloopPipeline& pipeline,
                                                State& state, int steps, int thread,
                                                typename Math::TensorStorage& stages, Sums& sums,
                                                Issued on_issued) {
  Math math;
  // It takes the parameters of CUTLASS's own loads, but reads none of them.
  math.mma(pipeline, state, sums, steps, thread, stages,
           reinterpret_cast<const typename Math::Params&>(stages));
  on_issued();
  math.mma_tail(pipeline, state, steps);
  state.advance(steps);
}

}  // namespace cutlass_ops::detail
