// CUTLASS's own sm90 GemmUniversal, with its main loop, epilogue and scheduler and no clusters.
#pragma once

// clang-format off
#include "cute/tensor.hpp"
#include "cutlass/device_kernel.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
// clang-format on

#include "kernels/common/cutlass_types.cuh"
#include "kernels/common/runtime.h"

#if defined(__CUDA_ARCH__) && !defined(CUTLASS_GDC_ENABLED)
#error "it waits for the kernel before it only with sm_90a and -DCUTLASS_ENABLE_GDC_FOR_SM90"
#endif

namespace cutlass_ops::stock {

template <class Row, class C, class D>
struct Gemm {
  using T = CutlassElement<typename Row::Element>;
  using TileShape =
      cute::Shape<cute::Int<Row::kTileM>, cute::Int<Row::kTileN>, cute::Int<Row::kTileK>>;
  using OneBlock = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, T, CutlassLayout<Row::kLayoutA>,
      Row::kAlignment, T, CutlassLayout<Row::kLayoutB>, Row::kAlignment, float, TileShape, OneBlock,
      cutlass::gemm::collective::StageCount<Row::kStages>,
      cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, OneBlock,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, C, cutlass::layout::RowMajor,
      Row::kAlignment, D, cutlass::layout::RowMajor, kVectorBytes / sizeof(D),
      cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  static_assert(Kernel::SharedStorageSize <= Row::kSharedBytes);

  static cudaError_t launch_slice(const Launch& launch, int slice) {
    const auto& [d, c, alpha, beta] = launch.out;
    const int64_t k = slice * launch.slice_k;
    typename Kernel::Arguments arguments{
        cutlass::gemm::GemmUniversalMode::kGemm,
        {int(launch.m), int(launch.n), int(std::min(launch.k - k, launch.slice_k)),
         int(launch.batch)},
        {address_of<T>(launch.a, 0, 0, k),
         operand_stride<typename Kernel::StrideA, Row::kLayoutA>(launch.a),
         address_of<T>(launch.b, 0, k, 0),
         operand_stride<typename Kernel::StrideB, Row::kLayoutB>(launch.b)},
        {{float(alpha), float(beta)},
         static_cast<const C*>(c.data ? c.data : d.data),
         {(c.data ? c : d).row_stride, {}, (c.data ? c : d).batch_stride},
         address_of<D>(d, slice, 0, 0),
         {d.row_stride, {}, d.batch_stride * launch.slices}},
        {launch.device, launch.sm_count}};
    arguments.scheduler.max_swizzle_size = 8;

    // This binds a context to a new thread, which CUTLASS needs to encode its tensor maps.
    cudaFuncAttributes unused;
    if (auto error = cudaFuncGetAttributes(&unused, cutlass::device_kernel<Kernel>)) return error;
    const auto params = Kernel::to_underlying_arguments(arguments, nullptr);
    static DeviceFunction function(cutlass::device_kernel<Kernel>, Kernel::SharedStorageSize);
    return function.launch(
        {Kernel::get_grid_shape(params), Kernel::get_block_shape(), Kernel::SharedStorageSize},
        &params, launch.device, launch.stream);
  }
};

// The plan gives it an aligned result and c of its own dtype, or else float32 partial sums.
template <class Row>
cudaError_t launch(const Launch& launch) {
  using T = CutlassElement<typename Row::Element>;
  if (launch.out.d.dtype == launch.a.dtype) return Gemm<Row, T, T>::launch_slice(launch, 0);
  for (int slice = 0; slice < launch.slices; ++slice) {
    if (auto error = Gemm<Row, void, float>::launch_slice(launch, slice)) return error;
  }
  return cudaSuccess;
}

}  // namespace cutlass_ops::stock
