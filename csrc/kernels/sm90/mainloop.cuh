// CUTLASS's wgmma math behind our own loads, which make the cluster's shape and the slices of K
// run-time values: one instantiation then serves what would take dozens.
#pragma once

#include "cutlass_ops/detail/wgmma_math.cuh"
#include "kernels/sm90/row_major.cuh"
#include "kernels/sm90/three_products.cuh"
#include "kernels/sm90/work_queue.cuh"

namespace cutlass_ops::sm90 {

// The schedule tag of kernel.cuh.
struct KernelTmaDrawnTiles {};

// Two warp groups side by side, each with the math of `Half`. The builder only stacks them.
template <class Row, class Half>
using SideBySide = cutlass::gemm::collective::CollectiveMma<
    typename Half::DispatchPolicy,
    cute::Shape<cute::Int<Row::kTileM>, cute::Int<Row::kTileN>, cute::Int<Row::kTileK>>,
    typename Half::ElementA, typename Half::StrideA, typename Half::ElementB,
    typename Half::StrideB,
    decltype(cute::make_tiled_mma(typename Half::TiledMma::Atom{},
                                  cute::Layout<cute::Shape<cute::_1, cute::_2, cute::_1>>{})),
    typename Half::GmemTiledCopyA, typename Half::SmemLayoutAtomA, void, cute::identity,
    typename Half::GmemTiledCopyB, typename Half::SmemLayoutAtomB, void, cute::identity>;

template <class Row>
struct Mainloop {
  using T = typename Row::Element;
  static constexpr bool kMajorKOfA = Row::kLayoutA == Layout::row;
  static constexpr bool kMajorKOfB = Row::kLayoutB == Layout::col;
  using Built = detail::WgmmaMath<T, Row::kTileM, Row::kWidth, Row::kTileK, kMajorKOfA, kMajorKOfB,
                                  Row::kStages, Row::kPingpong ? 1 : 2>;
  using Math = std::conditional_t<
      Row::kThreeProducts, ThreeProducts<Built>,
      std::conditional_t<Row::kWidth == Row::kTileN, Built, SideBySide<Row, Built>>>;
  using A =
      detail::TmaOperand<T, typename Math::SmemLayoutAtomA, Row::kTileM, Row::kTileK, kMajorKOfA>;
  using B =
      detail::TmaOperand<T, typename Math::SmemLayoutAtomB, Row::kTileN, Row::kTileK, kMajorKOfB>;
  using Pipeline = typename Math::MainloopPipeline;
  using Stages = typename Math::TensorStorage;
  static constexpr int kMathThreads = cute::size(typename Math::TiledMma{});

  struct DispatchPolicy {
    using Schedule = KernelTmaDrawnTiles;
  };

  static_assert(Built::DispatchPolicy::Stages == Row::kStages &&
                A::kMostSharers >= kMaxClusterSide);
  static_assert(cute::size<1>(typename Built::TiledMma::AtomShape_MNK{}) == Row::kWidth,
                "the store expects one wgmma across a warp group's columns");

  struct Params {
    A a;
    B b;
    Cluster cluster;
    uint32_t first_row;  // the blocks of a cluster whose place along M is 0, as a mask of ranks
  };

  // TMA fills what the last slice reads past K with zeros.
  static cudaError_t make_params(const Launch& launch, Params& params) {
    params.cluster = launch.cluster;
    params.first_row = 0;
    for (int n = 0; n < launch.cluster.n; ++n) params.first_row |= 1 << n * launch.cluster.m;

    constexpr bool kRounds = sizeof(T) == 4 && !Row::kThreeProducts;
    const auto a = row_major(launch.a, Row::kLayoutA, launch.batch, launch.m, launch.k);
    const auto b = row_major(launch.b, Row::kLayoutB, launch.batch, launch.k, launch.n);
    if (auto error = params.a.describe(a, launch.cluster.n, kRounds)) return error;
    return params.b.describe(b, launch.cluster.m, kRounds);
  }

  __device__ static void prefetch_descriptors(const Params& params) {
    cute::prefetch_tma_descriptor(&params.a.map);
    cute::prefetch_tma_descriptor(&params.b.map);
  }

  __device__ static Pipeline pipeline(typename Pipeline::SharedStorage& barriers, bool loads) {
    const dim3 cluster = cute::cluster_shape();
    return detail::stage_pipeline<Math>(barriers, A::kBytes + B::kBytes, loads,
                                        cute::make_shape(int(cluster.x), int(cluster.y), 1));
  }

  __device__ static auto empty_sums() {
    return cute::partition_fragment_C(
        typename Math::TiledMma{}, cute::Shape<cute::Int<Row::kTileM>, cute::Int<Row::kTileN>>{});
  }

  // Calls near_end() once, when at most kLastSteps are left. Small tiles are bound by this loop.
  template <int kLastSteps, class State, class NearEnd>
  __device__ __forceinline__ static void load(const Params& params, const WorkTile& work,
                                              int step_stride, Pipeline& pipeline, State& state,
                                              Stages& stages, NearEnd near_end) {
    // The block's place in its cluster. From blockIdx, the compiler would read it again each step.
    const int m = unsigned(work.m0) / Row::kTileM & (params.cluster.m - 1);
    const int n = unsigned(work.n0) / Row::kTileN & (params.cluster.n - 1);
    const uint16_t same_a = params.first_row << m;
    const uint16_t same_b = ((1 << params.cluster.m) - 1) << n * params.cluster.m;
    const int near = min(work.steps, kLastSteps);
#pragma unroll 1
    for (int left = work.steps, step = work.first_step; left > 0; --left, step += step_stride) {
      if (left == near) near_end();
      detail::fill_stage(pipeline, state, [&](int stage, uint64_t* barrier) {
        params.a.load(stages.smem_A.data(), stage, barrier, work.m0, step, work.matrix, n, same_a);
        params.b.load(stages.smem_B.data(), stage, barrier, work.n0, step, work.matrix, m, same_b);
      });
    }
  }
};

}  // namespace cutlass_ops::sm90
