// Sliced-K for float32 and float64. A tile that is too small to keep a block's threads busy has
// each stage of K divided among groups of them, whose sums meet in shared memory in a fixed order.
#pragma once

#include "cutlass_ops/detail/pipeline.cuh"
#include "cutlass_ops/detail/simt_math.cuh"
#include "kernels/common/block_work.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/sliced/dmma_math.cuh"

namespace cutlass_ops::sliced {

struct Params : TiledProblem {
  Vectorized vectorized;
};

template <class Row>
struct Gemm {
  using T = typename Row::Element;
  static constexpr int kThreads = Row::kThreads, kRun = kVectorBytes / sizeof(T);
  using Work = BlockWork<Row, Row::kTensor>;
  using A = typename Work::A;
  using B = typename Work::B;
  using Math = std::conditional_t<Row::kTensor, DmmaMath<A, B, Row::kWarpM, Row::kWarpN>,
                                  detail::SimtMath<A, B, 8, 8>>;

  static constexpr int kGroups = Row::kTileK / Row::kWarpK;
  static constexpr int kStageElements = A::kElements + B::kElements, kSumsPitch = Row::kTileN + 4;
  static constexpr int kSharedBytes =
      std::max(Row::kStages * kStageElements, kGroups* Row::kTileM* kSumsPitch) * sizeof(T);
  static_assert(kGroups * Math::kThreads == kThreads && Row::kWarpK % Math::kStep == 0);
  static_assert(kSharedBytes <= Row::kSharedBytes);

  // The usual case, straight from registers: a tensor core leaves each lane pairs of neighbours.
  // c has one row at most.
  __device__ __forceinline__ static void store_pairs(const Params& p, const TileIndex& tile,
                                                     const Math& math) {
    // With no c, a zero that leaves the sign of any other.
    const T alpha = p.out.alpha, beta = p.out.c.data ? p.out.beta : -0.0;
    T c[Math::kCols] = {};
    if (p.out.c.data) {
#pragma unroll
      for (int j = 0; j < Math::kCols; ++j) {
        c[j] = *address_of<T>(p.out.c, tile.matrix, 0, tile.n * Row::kTileN + math.col(j));
      }
    }
#pragma unroll
    for (int i = 0; i < Math::kRows; ++i) {
      const int row = tile.m * Row::kTileM + math.row(i);
      if (row >= p.m) break;
      T* const d_row = static_cast<T*>(p.out.d.data) + offset_of(p.out.d, tile.matrix, row, 0) +
                       tile.n * Row::kTileN;
#pragma unroll
      for (int j = 0; j < Math::kCols; j += 2) {
        *reinterpret_cast<Vector<T, 2>*>(d_row + math.col(j)) = {
            plus_c(alpha * T(math.sums[i][j]), beta, c[j]),
            plus_c(alpha * T(math.sums[i][j + 1]), beta, c[j + 1])};
      }
    }
  }

  // To rows that are not aligned, or to columns: neighbouring lanes take neighbouring elements.
  template <bool kByColumns>
  __device__ __forceinline__ static void store_elements(const Params& p, const TileIndex& tile,
                                                        const T* shared) {
    constexpr int kLength = kByColumns ? Row::kTileM : Row::kTileN, kLines = kThreads / kLength;
    static_assert(kLines * kLength == kThreads);
    const int top = tile.m * Row::kTileM, left = tile.n * Row::kTileN;
    const int rows = min(Row::kTileM, p.m - top), cols = min(Row::kTileN, p.n - left);
    const int along = threadIdx.x % kLength, first = threadIdx.x / kLength;
    const int row = kByColumns ? along : first, col = kByColumns ? first : along;
    const int lines = row >= rows || col >= cols ? 0 : kByColumns ? cols : rows;
    const int64_t step = kLines * (kByColumns ? p.out.d.col_stride : p.out.d.row_stride);
    const T alpha = p.out.alpha;
    T* target = address_of<T>(p.out.d, tile.matrix, top + row, left + col);
    shared += row * kSumsPitch + col;
#pragma unroll 4
    for (int line = first; line < lines; line += kLines) {
      T total = 0;
#pragma unroll
      for (int other = 0; other < kGroups; ++other)
        total += shared[other * Row::kTileM * kSumsPitch];
      *target = alpha * total;
      target += step;
      shared += kLines * (kByColumns ? 1 : kSumsPitch);
    }
  }

  __device__ __forceinline__ static void finish(const Params& p, const Work& work, const Math& math,
                                                int group, T* shared) {
    const TileIndex& tile = work.tile;
#pragma unroll
    for (int i = 0; i < Math::kRows; ++i) {
      const int row = math.row(i) - work.rows_before();
      T* smem_row = shared + (group * Row::kTileM + row) * kSumsPitch;
#pragma unroll
      for (int j = 0; j < Math::kCols; ++j) {
        const int col = math.col(j) - work.cols_before();
        if (!Row::kTensor || (row >= 0 && col >= 0)) smem_row[col] = math.sums[i][j];
      }
    }
    __syncthreads();
    if (!p.vectorized.d && !p.out.c.data) {
      return p.out.d.row_stride == 1 ? store_elements<true>(p, tile, shared)
                                     : store_elements<false>(p, tile, shared);
    }
    // Many blocks on an SM leave no registers for unrolling.
#pragma unroll(Row::kBlocksPerSm > 4 ? 1 : 2)
    for (int at = threadIdx.x * kRun; at < Row::kTileM * Row::kTileN; at += kThreads * kRun) {
      const int row = at / Row::kTileN, col = at % Row::kTileN;
      Vector<T, kRun> total{};
#pragma unroll
      for (int other = 0; other < kGroups; ++other) {
        total += *reinterpret_cast<Vector<T, kRun>*>(
            shared + (other * Row::kTileM + row) * kSumsPitch + col);
      }
      if (tile.m * Row::kTileM + row < p.m) {
        finish_run<T, kRun>(p.out, p.vectorized, tile.matrix, tile.m * Row::kTileM + row,
                            tile.n * Row::kTileN + col, p.n, total);
      }
    }
  }
};

template <class Row>
__global__ void __launch_bounds__(Row::kThreads, Row::kBlocksPerSm)
    gemm(const __grid_constant__ Params p) {
  using G = Gemm<Row>;
  using T = typename G::T;
  extern __shared__ __align__(16) char shared[];
  T* const stages = reinterpret_cast<T*>(shared);

  typename G::Work work{p};
  const int group = G::kGroups > 1 ? threadIdx.x / G::Math::kThreads : 0;
  typename G::Math math{int(threadIdx.x % G::Math::kThreads)};

  wait_for_earlier_kernels();
  detail::accumulate<Row::kStages, Row::kWarpK>(work.a, work.b, math, stages, work.k_extent,
                                                group * Row::kWarpK);
  launch_dependents();
  if constexpr (Row::kTensor && G::kGroups == 1) {
    if (p.vectorized.d && (!p.out.c.data || p.out.c.row_stride == 0) &&
        work.left + Row::kTileN <= p.n && work.rows_before() == 0)
      return G::store_pairs(p, work.tile, math);
  }
  __syncthreads();
  G::finish(p, work, math, group, stages);
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  const Params params{TiledProblem(launch, Row::kLayoutA, Row::kLayoutB),
                      vectorizable(launch.out, Gemm<Row>::kRun)};
  static DeviceFunction function(gemm<Row>, Gemm<Row>::kSharedBytes);
  return function.launch({params.order.count(), Row::kThreads, Gemm<Row>::kSharedBytes}, &params,
                         launch.device, launch.stream);
}

}  // namespace cutlass_ops::sliced
