// The launcher of CUTLASS 2.x GemmUniversal: SIMT, and mma.sync from Volta to Hopper.
#pragma once

#include "cutlass/epilogue/thread/conversion_op.h"
#include "cutlass/gemm/kernel/default_gemm.h"
#include "cutlass/gemm/kernel/gemm_universal.h"
#include "cutlass/gemm/threadblock/threadblock_swizzle.h"
#include "kernels/common/cutlass_types.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/common/tile_order.cuh"
#include "kernels/cutlass2x/epilogue.cuh"

namespace cutlass_ops::cutlass2x {

// Hands GemmUniversal the tile and K slice that the entry point chose.
struct ChosenTile {
  cutlass::gemm::GemmCoord coord;
  __device__ cutlass::gemm::GemmCoord get_tile_offset(int) const { return coord; }
};

template <class Row>
struct Gemm {
  using T = typename Row::Element;
  using Element = CutlassElement<T>;
  static constexpr bool kSimt = Row::kInstructionM == 1;
  static constexpr int kRun = kSimt || sizeof(T) == 8 ? 1 : 4;

  using Stock = cutlass::gemm::kernel::DefaultGemm<
      Element, CutlassLayout<Row::kLayoutA>, Row::kAlignment, Element, CutlassLayout<Row::kLayoutB>,
      Row::kAlignment, Wide<T>, cutlass::layout::RowMajor, Wide<T>,
      std::conditional_t<kSimt, cutlass::arch::OpClassSimt, cutlass::arch::OpClassTensorOp>,
      typename Row::Arch, cutlass::gemm::GemmShape<Row::kTileM, Row::kTileN, Row::kTileK>,
      cutlass::gemm::GemmShape<Row::kWarpM, Row::kWarpN, Row::kWarpK>,
      cutlass::gemm::GemmShape<Row::kInstructionM, Row::kInstructionN, Row::kInstructionK>,
      cutlass::epilogue::thread::Convert<Wide<T>, kRun, Wide<T>>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, Row::kStages,
      /*SplitKSerial=*/false, typename Row::Operator>;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<typename Stock::Mma,
                                           Epilogue<T, typename Stock::Epilogue>, ChosenTile>;

  struct Params {
    typename Kernel::Params kernel;
    TileOrder order;
  };

  static_assert(sizeof(typename Kernel::SharedStorage) <= Row::kSharedBytes);
};

// GemmUniversal takes either a batch or K slices, on a grid axis that stops at 65535. This gives it
// both, on the long axis.
template <class Row>
__global__ void __launch_bounds__(Gemm<Row>::Kernel::kThreadCount, Row::kBlocksPerSm)
    gemm_universal(const typename Gemm<Row>::Params params) {
  using Kernel = typename Gemm<Row>::Kernel;
  using T = typename Row::Element;
  extern __shared__ __align__(16) char shared[];

  const TileIndex tile = params.order[blockIdx.x];
  typename Kernel::Params own = params.kernel;
  const int slices = own.grid_tiled_shape.k(), matrix = tile.matrix / slices;
  own.mode = cutlass::gemm::GemmUniversalMode::kGemmSplitKParallel;
  own.ptr_A = static_cast<T*>(own.ptr_A) + matrix * own.batch_stride_A;
  own.ptr_B = static_cast<T*>(own.ptr_B) + matrix * own.batch_stride_B;
  own.params_D.matrix = tile.matrix;
  ChosenTile chosen{{tile.m, tile.n, tile.matrix - matrix * slices}};

  wait_for_earlier_kernels();
  Kernel().run_with_swizzle(own, *reinterpret_cast<typename Kernel::SharedStorage*>(shared),
                            chosen);
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  using Kernel = typename Gemm<Row>::Kernel;
  typename Gemm<Row>::Params params{};
  params.order = TileOrder(launch, Row::kTileM, Row::kTileN);

  auto& kernel = params.kernel;
  kernel.problem_size = {int(launch.m), int(launch.n), int(launch.k)};
  kernel.grid_tiled_shape = {int(ceil_div(launch.m, Row::kTileM)),
                             int(ceil_div(launch.n, Row::kTileN)), launch.slices};
  kernel.gemm_k_size = launch.slice_k;
  kernel.params_A = typename Kernel::LayoutA(leading_dimension<Row::kLayoutA>(launch.a));
  kernel.params_B = typename Kernel::LayoutB(leading_dimension<Row::kLayoutB>(launch.b));
  kernel.params_D = {launch.out, 0, vectorizable(launch.out, Gemm<Row>::kRun)};
  kernel.ptr_A = launch.a.data;
  kernel.ptr_B = launch.b.data;
  kernel.batch_stride_A = launch.a.batch_stride;
  kernel.batch_stride_B = launch.b.batch_stride;

  constexpr int kSharedBytes = sizeof(typename Kernel::SharedStorage);
  static DeviceFunction function(gemm_universal<Row>, kSharedBytes);
  return function.launch({params.order.count(), Kernel::kThreadCount, kSharedBytes}, &params,
                         launch.device, launch.stream);
}

}  // namespace cutlass_ops::cutlass2x
