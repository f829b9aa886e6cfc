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

#include "kernels/cutlass_types.cuh"
#include "kernels/sm90/fusing_epilogue.cuh"
#include "kernels/sm90/mainloop.cuh"
#include "kernels/sm90/stream_k.cuh"

#if defined(__CUDA_ARCH__) && !defined(CUTLASS_GDC_ENABLED)
#error "wgmma kernels need sm_90a and -DCUTLASS_ENABLE_GDC_FOR_SM90"
#endif

namespace cutlass_ops::sm90 {

template <class Row>
struct Gemm {
  using T = typename Row::Element;
  using Element = CutlassElement<T>;
  using Schedule =
      std::conditional_t<Row::kPingpong, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
  // The builder of the register-fed mainloop takes no stage count, only the room left for stages.
  static constexpr int kCarveout =
      cutlass::gemm::collective::detail::sm90_smem_capacity_bytes - 1024 -
      Row::kStages * (Row::kTileM + Row::kTileN) * Row::kTileK * int(sizeof(T));
  using Collective = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, CutlassLayout<Row::kLayoutA>,
      Row::kAlignment, Element, CutlassLayout<Row::kLayoutB>, Row::kAlignment, float,
      cute::Shape<cute::Int<Row::kTileM>, cute::Int<Row::kTileN>, cute::Int<Row::kTileK>>,
      cute::Shape<cute::Int<Row::kClusterM>, cute::Int<Row::kClusterN>, cute::_1>,
      cutlass::gemm::collective::StageCountAutoCarveout<kCarveout>, Schedule>::CollectiveOp;
  using Mainloop = SlicedMainloop<Collective>;
  using Scheduler =
      std::conditional_t<Row::kStreamK, StreamKScheduler<Row::kClusterM, Row::kClusterN>,
                         BandScheduler<Row::kClusterM, Row::kClusterN>>;
  static constexpr int kWarps = Row::kPingpong ? 4 : 8;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>, Mainloop,
      std::conditional_t<Row::kFuses,
                         FusingEpilogue<T, Row::kTileM, Row::kTileN, kWarps, Row::kRing,
                                        Row::kLayoutB == Layout::row>,
                         Epilogue<T, Row::kTileM, Row::kTileN, kWarps, Row::kRing>>,
      SchedulerTag<Scheduler>>;

  static_assert(Collective::DispatchPolicy::Stages == Row::kStages);
  static_assert(Kernel::SharedStorageSize <= Row::kSharedBytes);
  static_assert(cute::size<1>(typename Collective::TiledMma::AtomShape_MNK{}) == Row::kTileN,
                "the epilogue expects one wgmma across the tile");
};

// CuTe reports a failed encode only by leaving the descriptor zeroed.
template <class Copy>
bool is_encoded(const Copy& copy) {
  const auto* bytes = reinterpret_cast<const char*>(copy.get_tma_descriptor());
  return std::any_of(bytes, bytes + sizeof(CUtensorMap), [](char byte) { return byte != 0; });
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  using Collective = typename Gemm<Row>::Collective;
  using Element = typename Gemm<Row>::Element;
  using Kernel = typename Gemm<Row>::Kernel;

  // The driver encodes tensor maps only on a thread that has a context bound.
  if (auto error = cudaSetDevice(launch.device)) return error;
  const int m = launch.m, n = launch.n;
  const auto operands = Collective::to_underlying_arguments(
      cute::make_shape(m, n, int(launch.k), int(launch.batch)),
      {static_cast<const Element*>(launch.a.data),
       operand_stride<typename Collective::StrideA, Row::kLayoutA>(launch.a),
       static_cast<const Element*>(launch.b.data),
       operand_stride<typename Collective::StrideB, Row::kLayoutB>(launch.b)},
      nullptr);
  if (!is_encoded(operands.tma_load_a) || !is_encoded(operands.tma_load_b)) {
    return cudaErrorInvalidValue;
  }

  // Where K is the outer dimension of both operands, slices that take turns read memory in order.
  constexpr bool kInterleaved = Row::kLayoutA == Layout::col && Row::kLayoutB == Layout::row;
  typename Kernel::Params params{
      cutlass::gemm::GemmUniversalMode::kBatched,
      {m, n, int(launch.slice_k), int(launch.batch * launch.slices)},
      {operands, launch.slices, kInterleaved ? 1 : int(ceil_div(launch.slice_k, Row::kTileK)),
       kInterleaved ? launch.slices : 1}};
  if (auto error = Kernel::CollectiveEpilogue::make_params(launch, params.epilogue)) return error;
  params.scheduler = {launch, Row::kTileM * Row::kClusterM, Row::kTileN * Row::kClusterN};

  const uint32_t clusters = std::clamp<uint32_t>(
      launch.sm_count / (Row::kClusterM * Row::kClusterN), 1, params.scheduler.clusters_wanted());
  const Grid grid{dim3(clusters * Row::kClusterM, Row::kClusterN), Kernel::get_block_shape(),
                  Kernel::SharedStorageSize, dim3(Row::kClusterM, Row::kClusterN)};
  static DeviceFunction function(cutlass::device_kernel<Kernel>, Kernel::SharedStorageSize);
  return function.launch(grid, &params, launch.device, launch.stream);
}

}  // namespace cutlass_ops::sm90
