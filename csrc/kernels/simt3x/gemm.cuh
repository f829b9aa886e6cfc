// CUTLASS 3.x GemmUniversal on CUDA cores: float64 for GPUs without float64 tensor cores.
#pragma once

// clang-format off
#include "cute/tensor.hpp"
#include "cute/atom/mma_atom.hpp"
#include "cutlass/gemm/collective/collective_mma_decl.hpp"
#include "cutlass/gemm/collective/sm70_mma_twostage.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
// clang-format on

#include "cutlass/epilogue/thread/conversion_op.h"
#include "kernels/common/cutlass_types.cuh"

namespace cutlass_ops::simt3x {

// Writes each sum from the register that holds it.
template <class T>
struct Epilogue {
  using ElementAccumulator = T;
  using ElementC = T;
  using ElementD = T;
  using StrideC = cute::Stride<int64_t, cute::_1, int64_t>;
  using StrideD = StrideC;
  using GmemTiledCopyC = void;
  using GmemTiledCopyD = void;
  using ThreadEpilogueOp = cutlass::epilogue::thread::Convert<T, 1>;
  using Arguments = Output;
  using Params = Output;
  struct SharedStorage {};

  template <class ProblemShape>
  static Params to_underlying_arguments(const ProblemShape&, const Arguments& out, void*) {
    return out;
  }

  template <class ProblemShape, class TileShape, class Coord, class Sums, class Mma, class Residue>
  __device__ void operator()(ProblemShape, TileShape shape, Coord tile, const Sums& sums, Mma mma,
                             Residue residue, int thread, char*) const {
    using cute::get;
    const auto places = mma.get_thread_slice(thread).partition_C(
        cute::make_identity_tensor(cute::take<0, 2>(shape)));
#pragma unroll
    for (int i = 0; i < cute::size(sums); ++i) {
      const int row = get<0>(places(i)), col = get<1>(places(i));
      if (row < get<0>(residue) && col < get<1>(residue)) {
        finish<T>(out, get<3>(tile), get<0>(tile) * get<0>(shape) + row,
                  get<1>(tile) * get<1>(shape) + col, sums(i));
      }
    }
  }

  Output out;
};

// How 256 threads bring a tile of one operand into shared memory.
template <class T, int kExtent, int kTileK, bool kMajorK>
struct Operand {
  using Atom = cute::Copy_Atom<cute::UniversalCopy<T>, T>;
  using Threads =
      std::conditional_t<kMajorK,
                         cute::Layout<cute::Shape<cute::Int<256 / kTileK>, cute::Int<kTileK>>,
                                      cute::Stride<cute::Int<kTileK>, cute::_1>>,
                         cute::Layout<cute::Shape<cute::Int<kExtent>, cute::Int<256 / kExtent>>>>;
  using Copy = decltype(cute::make_tiled_copy(Atom{}, Threads{}));
  // The padding spreads the transposing stores of a K-major operand over the banks.
  using Shared = cute::Layout<cute::Shape<cute::Int<kExtent>, cute::Int<kTileK>>,
                              cute::Stride<cute::_1, cute::Int<kExtent + (kMajorK ? 2 : 0)>>>;
};

template <class Row>
struct Gemm {
  using T = typename Row::Element;
  using A = Operand<T, Row::kTileM, Row::kTileK, Row::kLayoutA == Layout::row>;
  using B = Operand<T, Row::kTileN, Row::kTileK, Row::kLayoutB == Layout::col>;
  using Mma = cute::TiledMMA<cute::MMA_Atom<cute::UniversalFMA<T>>,
                             cute::Layout<cute::Shape<cute::_16, cute::_16, cute::_1>,
                                          cute::Stride<cute::_16, cute::_1, cute::_0>>>;
  using Mainloop = cutlass::gemm::collective::CollectiveMma<
      cutlass::gemm::MainloopSm70TwoStage,
      cute::Shape<cute::Int<Row::kTileM>, cute::Int<Row::kTileN>, cute::Int<Row::kTileK>>, T,
      cutlass::gemm::TagToStrideA_t<CutlassLayout<Row::kLayoutA>>, T,
      cutlass::gemm::TagToStrideB_t<CutlassLayout<Row::kLayoutB>>, Mma, typename A::Copy,
      typename A::Shared, typename A::Atom, cute::identity, typename B::Copy, typename B::Shared,
      typename B::Atom, cute::identity>;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue<T>>;

  static_assert(Kernel::SharedStorageSize <= Row::kSharedBytes);
  static_assert(Kernel::SharedStorageSize <= 48 * 1024, "the launch does not ask for more");
};

template <class T>
View shifted(View view, int64_t matrix, int64_t row, int64_t col) {
  if (view.data) view.data = address_of<T>(view, matrix, row, col);
  return view;
}

// This kernel has no K slices and keeps N and the batch on grid axes that stop at 65535, so a
// problem may take several launches.
template <class Row>
cudaError_t launch(const Launch& launch) {
  using T = typename Row::Element;
  using Kernel = typename Gemm<Row>::Kernel;
  constexpr int64_t kMaxMatrices = 65535, kMaxCols = kMaxMatrices * Row::kTileN;

  const auto launch_part = [&](int64_t slice, int64_t matrix, int64_t col) {
    const int64_t k = slice * launch.slice_k;
    Output out = launch.out;
    out.c = shifted<T>(out.c, matrix, 0, col);
    out.d = shifted<T>(out.d, matrix * launch.slices + slice, 0, col);
    out.d.batch_stride *= launch.slices;
    const typename Kernel::Arguments arguments{
        cutlass::gemm::GemmUniversalMode::kBatched,
        {int(launch.m), int(std::min(launch.n - col, kMaxCols)),
         int(std::min(launch.k - k, launch.slice_k)),
         int(std::min(launch.batch - matrix, kMaxMatrices))},
        {address_of<T>(launch.a, matrix, 0, k),
         operand_stride<typename Kernel::StrideA, Row::kLayoutA>(launch.a),
         address_of<T>(launch.b, matrix, k, col),
         operand_stride<typename Kernel::StrideB, Row::kLayoutB>(launch.b)},
        out};
    // Not by CUTLASS's adapter, which reports every failure of a launch as an internal error.
    auto params = Kernel::to_underlying_arguments(arguments, nullptr);
    void* parameters[] = {&params};
    return cudaLaunchKernel(cutlass::device_kernel<Kernel>, Kernel::get_grid_shape(params),
                            Kernel::get_block_shape(), parameters, Kernel::SharedStorageSize,
                            launch.stream);
  };
  for (int64_t slice = 0; slice < launch.slices; ++slice) {
    for (int64_t matrix = 0; matrix < launch.batch; matrix += kMaxMatrices) {
      for (int64_t col = 0; col < launch.n; col += kMaxCols) {
        if (auto error = launch_part(slice, matrix, col)) return error;
      }
    }
  }
  return cudaSuccess;
}

}  // namespace cutlass_ops::simt3x
