// Sliced-K for float32 and float64. A tile that is too small to keep a block's threads busy has
// each stage of K divided among groups of them, whose sums meet in shared memory in a fixed order.
#pragma once

#include "kernels/pdl.cuh"
#include "kernels/runtime.h"
#include "kernels/sliced/math.cuh"
#include "kernels/sliced/operand.cuh"
#include "kernels/tile_order.cuh"

namespace cutlass_ops::sliced {

struct Params {
  View a, b;
  Output out;
  TileOrder order;
  int m, n, k, slices, slice_k;
  bool vectorized;
};

template <class Row>
struct Gemm {
  using T = typename Row::Element;
  static constexpr int kThreads = Row::kThreads, kRun = kVectorBytes / sizeof(T);
  using A = Operand<T, Row::kTileM, Row::kTileK, Row::kLayoutA == Layout::row, kThreads>;
  using B = Operand<T, Row::kTileN, Row::kTileK, Row::kLayoutB == Layout::col, kThreads>;
  using Math =
      std::conditional_t<Row::kTensor, DmmaMath<A, B, Row::kWarpM, Row::kWarpN>, SimtMath<A, B>>;

  static constexpr int kGroups = Row::kTileK / Row::kWarpK;
  static constexpr int kStageElements = A::kElements + B::kElements, kSumsPitch = Row::kTileN + 4;
  static constexpr int kSharedBytes =
      std::max(Row::kStages * kStageElements, kGroups* Row::kTileM* kSumsPitch) * sizeof(T);
  static_assert(kGroups * Math::kThreads == kThreads && Row::kWarpK % Math::kStep == 0);
  static_assert(kSharedBytes <= Row::kSharedBytes);

  __device__ __forceinline__ static void finish(const Params& p, const TileIndex& tile,
                                                const Math& math, int group, T* shared) {
#pragma unroll
    for (int i = 0; i < Math::kRows; ++i) {
      T* line = shared + (group * Row::kTileM + math.row(i)) * kSumsPitch;
#pragma unroll
      for (int j = 0; j < Math::kCols; ++j) line[math.col(j)] = math.sums[i][j];
    }
    __syncthreads();
#pragma unroll 4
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
  using A = typename G::A;
  using B = typename G::B;
  extern __shared__ __align__(16) char shared[];
  T* const stages = reinterpret_cast<T*>(shared);

  const TileIndex tile = p.order[blockIdx.x];
  const int matrix = tile.matrix / p.slices, start = (tile.matrix - matrix * p.slices) * p.slice_k;
  const int top = tile.m * Row::kTileM, left = tile.n * Row::kTileN;
  const int depth = min(p.slice_k, p.k - start);
  A a(address_of<T>(p.a, matrix, top, start), A::kMajorK ? p.a.row_stride : p.a.col_stride,
      p.m - top);
  B b(address_of<T>(p.b, matrix, start, left), B::kMajorK ? p.b.col_stride : p.b.row_stride,
      p.n - left);
  const int group = threadIdx.x / G::Math::kThreads;
  typename G::Math math{int(threadIdx.x % G::Math::kThreads)};

  int filled = 0;
  const auto next = [](int stage) { return stage + 1 == Row::kStages ? 0 : stage + 1; };
  const auto load = [&](int k) {
    if (k < depth) {
      a.load_async(stages + filled * G::kStageElements, depth - k);
      b.load_async(stages + filled * G::kStageElements + A::kElements, depth - k);
    }
    close_copy_group();
    filled = next(filled);
  };

  wait_for_earlier_kernels();
  for (int stage = 0; stage < Row::kStages - 1; ++stage) load(stage * Row::kTileK);
  const auto read = [&](int stage, int step) {
    const T* start = stages + stage * G::kStageElements;
    const int own = group * Row::kWarpK + step * G::Math::kStep;
    return math.read(start + A::offset(0, own), start + A::kElements + B::offset(0, own));
  };
  const auto await_stage = [] {
    wait_for_copies<Row::kStages - 2>();
    __syncthreads();
  };

  // Reading a step ahead keeps the math running through each barrier.
  constexpr int kSteps = Row::kWarpK / G::Math::kStep;
  await_stage();
  auto values = read(0, 0);
#pragma unroll 1
  for (int k = 0, stage = 0; k < depth; k += Row::kTileK) {
#pragma unroll
    for (int step = 1; step <= kSteps; ++step) {
      if (step == std::min(kSteps, 2)) load(k + (Row::kStages - 1) * Row::kTileK);
      if (step == kSteps) {
        await_stage();
        stage = next(stage);
      }
      const auto ahead = read(stage, step % kSteps);
      math.multiply(values);
      values = ahead;
    }
  }
  admit_next_kernel();
  __syncthreads();
  G::finish(p, tile, math, group, stages);
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  const Params params{launch.a,
                      launch.b,
                      launch.out,
                      TileOrder(launch, Row::kTileM, Row::kTileN),
                      int(launch.m),
                      int(launch.n),
                      int(launch.k),
                      launch.slices,
                      int(launch.slice_k),
                      vectorizable(launch.out, Gemm<Row>::kRun)};
  static DeviceFunction function(gemm<Row>, Gemm<Row>::kSharedBytes);
  return function.launch({params.order.count(), Row::kThreads, Gemm<Row>::kSharedBytes}, &params,
                         launch.device, launch.stream);
}

}  // namespace cutlass_ops::sliced
