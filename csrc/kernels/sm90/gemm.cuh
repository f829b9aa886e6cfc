// The launcher of CUTLASS 3.x GemmUniversal on Hopper: TMA loads, wgmma, warp specialization.
#pragma once

// Narrow includes: the umbrella headers bring in every later architecture too.
// clang-format off
#include "cute/tensor.hpp"
#include "cute/atom/mma_atom.hpp"
#include "cutlass/device_kernel.h"
#include "cutlass/gemm/collective/builders/sm90_gmma_builder.inl"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_rs_warpspecialized.hpp"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp"
#include "cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp"
#include "cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp"
// clang-format on

#include "kernels/common/cutlass_types.cuh"
#include "kernels/sm90/fusing_epilogue.cuh"
#include "kernels/sm90/mainloop.cuh"
#include "kernels/sm90/stream_k.cuh"
#include "kernels/sm90/three_products.cuh"

#if defined(__CUDA_ARCH__) && !defined(CUTLASS_GDC_ENABLED)
#error "wgmma kernels need sm_90a and -DCUTLASS_ENABLE_GDC_FOR_SM90"
#endif

namespace cutlass_ops::sm90 {

// CUTLASS's math for a tile of kTileN columns. The cluster's shape is a run-time value, and any
// static one of several blocks makes the kernel synchronize across it.
template <class Row, class Schedule, int kTileN>
using BuiltMath = typename cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, CutlassElement<typename Row::Element>,
    CutlassLayout<Row::kLayoutA>, Row::kAlignment, CutlassElement<typename Row::Element>,
    CutlassLayout<Row::kLayoutB>, Row::kAlignment, float,
    cute::Shape<cute::Int<Row::kTileM>, cute::Int<kTileN>, cute::Int<Row::kTileK>>,
    cute::Shape<cute::_2, cute::_1, cute::_1>,
    // The register-fed builder takes no stage count, only the room left for stages.
    cutlass::gemm::collective::StageCountAutoCarveout<
        cutlass::gemm::collective::detail::sm90_smem_capacity_bytes - 1024 -
        Row::kStages*(Row::kTileM + kTileN) * Row::kTileK* int(sizeof(typename Row::Element))>,
    Schedule>::CollectiveOp;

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
struct Gemm {
  using T = typename Row::Element;
  using Schedule =
      std::conditional_t<Row::kPingpong, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
  using Built = BuiltMath<Row, Schedule, Row::kWidth>;
  using Math = std::conditional_t<
      Row::kThreeProducts, ThreeProducts<Built>,
      std::conditional_t<Row::kWidth == Row::kTileN, Built, SideBySide<Row, Built>>>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>, Mainloop<Row, Math>,
      std::conditional_t<Row::kFuses, FusingEpilogue<Row>, Epilogue<Row>>,
      SchedulerTag<std::conditional_t<Row::kStreamK, StreamKScheduler, BandScheduler>>>;

  static_assert(Built::DispatchPolicy::Stages == Row::kStages);
  static_assert(Kernel::SharedStorageSize <= Row::kSharedBytes);
  static_assert(cute::size<1>(typename Built::TiledMma::AtomShape_MNK{}) == Row::kWidth,
                "the epilogue expects one wgmma across a warp group's columns");
};

template <class Row>
cudaError_t launch(const Launch& launch) {
  using Kernel = typename Gemm<Row>::Kernel;
  typename Kernel::Params params{
      cutlass::gemm::GemmUniversalMode::kBatched,
      {int(launch.m), int(launch.n), int(launch.slice_k), int(launch.batch * launch.slices)}};
  if (auto error = Kernel::CollectiveMainloop::make_params(launch, params.mainloop)) return error;
  if (auto error = Kernel::CollectiveEpilogue::make_params(launch, params.epilogue)) return error;
  params.scheduler = {launch};

  const auto [m, n] = launch.cluster;
  const Grid grid{dim3(params.scheduler.clusters * m, n), Kernel::get_block_shape(),
                  Kernel::SharedStorageSize, dim3(m, n)};
  static DeviceFunction function(cutlass::device_kernel<Kernel>, Kernel::SharedStorageSize);
  return function.launch(grid, &params, launch.device, launch.stream);
}

}  // namespace cutlass_ops::sm90
