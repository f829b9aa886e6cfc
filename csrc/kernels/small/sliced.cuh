// Sliced-K for IEEE float32. Each thread keeps 8 x 8 sums, which is what CUDA cores need to run near
// their peak; a tile too small for 256 such threads has its K divided among groups of them.
#pragma once

#include "kernels/async_copy.cuh"
#include "kernels/output.cuh"
#include "kernels/pdl.cuh"
#include "kernels/runtime.h"
#include "kernels/tile_order.cuh"

namespace cutlass_ops::sliced {

constexpr int kThreads = 256;
constexpr int kSide = 8;  // of a thread's sums
constexpr int kRun = 4;   // floats in a vector, and also the padding of a line

using Run = Vector<float, kRun>;

struct Params {
  View a, b;
  Output out;
  TileOrder order;
  int m, n, k, slices, slice_k;
  bool vectorized;
};

// One operand's share of a stage: kExtent rows of a, or columns of b, by kDepth values of K.
template <int kExtent, int kDepth, bool kMajorK>
class Operand {
  static constexpr int kLines = kMajorK ? kExtent : kDepth, kLength = kMajorK ? kDepth : kExtent;
  static constexpr int kPitch = kLength + kRun;
  static constexpr int kLinesPerPass = kThreads / (kLength / kRun);
  static_assert(kLines % kLinesPerPass == 0);

 public:
  static constexpr int kFloats = kLines * kPitch;

  __device__ Operand(const float* corner, int64_t line_stride, int extent)
      : line_(threadIdx.x / (kLength / kRun)),
        place_(threadIdx.x % (kLength / kRun) * kRun),
        extent_(extent),
        line_stride_(line_stride),
        next_(corner + line_ * line_stride + place_) {}

  // Copies the next kDepth values of K, of which `depth` are left. Zeros fill the rest.
  __device__ __forceinline__ void load_async(float* stage, int depth) {
    const int bytes = max(0, min((kMajorK ? depth : extent_) - place_, kRun)) * sizeof(float);
#pragma unroll
    for (int line = 0; line < kLines; line += kLinesPerPass) {
      copy_vector(stage + (line_ + line) * kPitch + place_, next_ + line * line_stride_,
                  line_ + line < (kMajorK ? extent_ : depth) ? bytes : 0);
    }
    next_ += kMajorK ? kDepth : kDepth * line_stride_;
  }

  // Which row or column is the ith of a thread. Both orders keep reads free of bank conflicts.
  __device__ static int index_of(int thread, int i) {
    return kMajorK ? thread + i * (kExtent / kSide)
                   : thread * kRun + i % kRun + i / kRun * (kExtent / 2);
  }

  __device__ __forceinline__ static void read(const float* stage, int thread, int k,
                                              float (&values)[kSide][kRun]) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const int at = kMajorK ? index_of(thread, i) * kPitch + k
                             : (k + i / 2) * kPitch + index_of(thread, i % 2 * kRun);
      const Run run = *reinterpret_cast<const Run*>(stage + at);
#pragma unroll
      for (int e = 0; e < kRun; ++e) {
        (kMajorK ? values[i][e] : values[i % 2 * kRun + e][i / 2]) = run.values[e];
      }
    }
  }

 private:
  int line_, place_, extent_;
  int64_t line_stride_;
  const float* next_;
};

template <class Row>
struct Gemm {
  static constexpr bool kRowsOfA = Row::kLayoutA == Layout::row;
  static constexpr bool kColsOfB = Row::kLayoutB == Layout::col;
  using A = Operand<Row::kTileM, Row::kTileK, kRowsOfA>;
  using B = Operand<Row::kTileN, Row::kTileK, kColsOfB>;
  using Sums = float[kSide][kSide];
  static constexpr int kAcross = Row::kTileN / kSide, kGroupThreads = Row::kTileM / kSide * kAcross;
  static constexpr int kGroups = kThreads / kGroupThreads, kGroupDepth = Row::kTileK / kGroups;
  static constexpr int kStageFloats = A::kFloats + B::kFloats, kSumsPitch = Row::kTileN + kRun;
  static constexpr int kSharedBytes =
      std::max(Row::kStages * kStageFloats, kGroups * Row::kTileM * kSumsPitch) * sizeof(float);
  static_assert(kGroupDepth % kRun == 0 && kSharedBytes <= Row::kSharedBytes);

  const int group = threadIdx.x / kGroupThreads;
  // A warp covers 4 x 8 threads of a wide tile, which reads the fewest distinct vectors.
  const int in_group = threadIdx.x % kGroupThreads;
  static constexpr int kWarpAcross = kAcross < 8 ? kAcross : 8;
  const int thread_m = in_group / kWarpAcross % (Row::kTileM / kSide);
  const int thread_n = in_group % kWarpAcross + in_group / kWarpAcross / (Row::kTileM / kSide) * 8;

  __device__ __forceinline__ void multiply(const float* stage, Sums& sums) const {
#pragma unroll
    for (int k = 0; k < kGroupDepth; k += kRun) {
      float a[kSide][kRun], b[kSide][kRun];
      A::read(stage, thread_m, group * kGroupDepth + k, a);
      B::read(stage + A::kFloats, thread_n, group * kGroupDepth + k, b);
      // Uses up each vector of b before the next, so that few are in registers at a time.
#pragma unroll
      for (int step = 0; step < kSide * kRun; ++step) {
        const int j = kColsOfB ? step / kRun : step % kSide, e = kColsOfB ? step % kRun : step / kSide;
#pragma unroll
        for (int i = 0; i < kSide; ++i) sums[i][j] += a[i][e] * b[j][e];
      }
    }
  }

  __device__ __forceinline__ void finish(const Params& p, const TileIndex& tile, const Sums& sums,
                                         float* shared) const {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      float* line = shared + (group * Row::kTileM + A::index_of(thread_m, i)) * kSumsPitch;
#pragma unroll
      for (int j = 0; j < kSide; ++j) line[B::index_of(thread_n, j)] = sums[i][j];
    }
    __syncthreads();
#pragma unroll 2
    for (int at = threadIdx.x * kRun; at < Row::kTileM * Row::kTileN; at += kThreads * kRun) {
      const int row = at / Row::kTileN, col = at % Row::kTileN;
      Run total{};
#pragma unroll
      for (int other = 0; other < kGroups; ++other) {
        total += *reinterpret_cast<Run*>(shared + (other * Row::kTileM + row) * kSumsPitch + col);
      }
      if (tile.m * Row::kTileM + row < p.m) {
        finish_run<float, kRun>(p.out, p.vectorized, tile.matrix, tile.m * Row::kTileM + row,
                                tile.n * Row::kTileN + col, p.n, total);
      }
    }
  }
};

template <class Row>
__global__ void __launch_bounds__(kThreads, Row::kBlocksPerSm)
    gemm(const __grid_constant__ Params p) {
  using G = Gemm<Row>;
  extern __shared__ __align__(16) float stages[];
  admit_next_kernel();

  const TileIndex tile = p.order[blockIdx.x];
  const int matrix = tile.matrix / p.slices, start = (tile.matrix - matrix * p.slices) * p.slice_k;
  const int top = tile.m * Row::kTileM, left = tile.n * Row::kTileN;
  const int depth = min(p.slice_k, p.k - start);
  typename G::A a(address_of<float>(p.a, matrix, top, start),
                  G::kRowsOfA ? p.a.row_stride : p.a.col_stride, p.m - top);
  typename G::B b(address_of<float>(p.b, matrix, start, left),
                  G::kColsOfB ? p.b.col_stride : p.b.row_stride, p.n - left);
  const G block;
  typename G::Sums sums = {};
  int filled = 0;
  const auto load = [&](int k) {
    if (k < depth) {
      a.load_async(stages + filled * G::kStageFloats, depth - k);
      b.load_async(stages + filled * G::kStageFloats + G::A::kFloats, depth - k);
    }
    close_copy_group();
    filled = filled + 1 == Row::kStages ? 0 : filled + 1;
  };

  wait_for_earlier_kernels();
  for (int stage = 0; stage < Row::kStages - 1; ++stage) load(stage * Row::kTileK);
#pragma unroll 1
  for (int k = 0; k < depth; k += Row::kTileK) {
    wait_for_copies<Row::kStages - 2>();
    __syncthreads();
    load(k + (Row::kStages - 1) * Row::kTileK);
    block.multiply(stages + filled * G::kStageFloats, sums);
  }
  __syncthreads();
  block.finish(p, tile, sums, stages);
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
                      vectorizable(launch.out, kRun)};
  static DeviceFunction function(gemm<Row>, Gemm<Row>::kSharedBytes);
  return function.launch({params.order.count(), kThreads, Gemm<Row>::kSharedBytes}, &params,
                         launch.device, launch.stream);
}

}  // namespace cutlass_ops::sliced
