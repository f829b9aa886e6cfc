// A small tile of the result over a long K, in any layout and alignment. K streams through shared
// memory and is sliced among the block's threads or warps, whose sums meet in a fixed order.
#pragma once

#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/common/tile_order.cuh"
#include "kernels/small/unit.cuh"

namespace cutlass_ops::streaming {

struct Params {
  PanelLayout a, b;
  Output out;
  TileOrder order;
  int m, n, k, slices, slice_k;
  int plain_k;  // up to here, no vector reaches past the end of an operand
  Tile tile;
};

constexpr int kStageBytes = kStagedBytes / kStreamingStages;

// A stage's K is a whole number of vectors, so a thread copies the same pieces of each.
class StageCopier {
 public:
  __device__ StageCopier(const Params& p, const Panel& a, const Panel& b, int rows, int cols,
                         int stage_k)
      : vectors_of_a_(p.a.smem.runs * p.a.smem.vectors_per_run),
        step_a_(p.tile.k * p.a.view.col_stride * p.a.size),
        step_b_(p.tile.k * p.b.view.row_stride * p.b.size) {
    extern __shared__ __align__(16) char shared[];
    const int vectors = vectors_of_a_ + p.b.smem.runs * p.b.smem.vectors_per_run;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int index = threadIdx.x + i * kStreamingThreads;
      Piece piece{shared};
      if (index < vectors_of_a_) {
        piece = a.piece_at({1, rows, stage_k}, index);
      } else if (index < vectors) {
        piece = b.piece_at({1, stage_k, cols}, index - vectors_of_a_);
      }
      sources_[i] = piece.global;
      offsets_[i] = piece.shared - shared;
      bytes_[i] = piece.end;
    }
  }

  __device__ __forceinline__ void load_async(char* stage) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (bytes_[i] > 0) detail::copy_vector(stage + offsets_[i], sources_[i], bytes_[i]);
      sources_[i] += int(threadIdx.x) + i * kStreamingThreads < vectors_of_a_ ? step_a_ : step_b_;
    }
  }

 private:
  static constexpr int kPieces = kStageBytes / kVectorBytes / kStreamingThreads;

  int vectors_of_a_;
  int64_t step_a_, step_b_;
  const char* sources_[kPieces];
  int offsets_[kPieces], bytes_[kPieces];
};

// Adds up `groups` tiles of sums. Spare lanes share an element.
template <class T>
__device__ void finish_tile(const Output& out, const Wide<T>* sums, int groups, int matrix, int top,
                            int left, int rows, int cols) {
  const int elements = rows * cols;
  int lanes = 1;
  while (lanes < 32 && lanes < groups && 2 * lanes * elements <= kStreamingThreads) lanes *= 2;
  const int lane = threadIdx.x % lanes;
  for (int first = 0; first < elements; first += kStreamingThreads / lanes) {
    const int element = first + threadIdx.x / lanes;
    Wide<T> sum = 0;
    if (element < elements) {
      for (int group = lane; group < groups; group += lanes)
        sum += sums[group * elements + element];
    }
    for (int gap = lanes / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    if (element < elements && lane == 0) {
      finish<T>(out, matrix, top + element / cols, left + element % cols, sum);
    }
  }
}

template <class Row>
__global__ void __launch_bounds__(kStreamingThreads, Row::kBlocksPerSm)
    gemm(const __grid_constant__ Params p) {
  using T = typename Row::Element;
  constexpr int kWorkers = kStreamingThreads / kLanesOf<Row>;
  static_assert(kWorkers * Row::kTileM * Row::kTileN * sizeof(Wide<T>) <= kStagedBytes);
  extern __shared__ __align__(16) char shared[];

  const TileIndex tile = p.order[blockIdx.x];
  const int matrix = tile.matrix / p.slices, start = (tile.matrix - matrix * p.slices) * p.slice_k;
  const int top = tile.m * p.tile.m, left = tile.n * p.tile.n;
  const int rows = min(p.tile.m, p.m - top), cols = min(p.tile.n, p.n - left);
  const int k_extent = min(p.slice_k, p.k - start);
  const int units_m = (rows - 1) / Row::kTileM + 1, units_n = (cols - 1) / Row::kTileN + 1;
  const int worker = threadIdx.x / kLanesOf<Row>, units = units_m * units_n;
  const int group = worker / units, groups = kWorkers / units;
  UnitOf<Row> unit{{worker % units / units_n, units_m, rows}, {worker % units_n, units_n, cols}};

  const auto panel_a = [&](int shift, int k) {
    return Panel(p.a, shared + shift, matrix, top, start + k);
  };
  const auto panel_b = [&](int shift, int k) {
    return Panel(p.b, shared + shift + p.a.smem.bytes, matrix, start + k, left);
  };
  const auto readers = unit.readers_of(panel_a(0, 0)[0], panel_b(0, 0)[0]);
  StageCopier copier(p, panel_a(0, 0), panel_b(0, 0), rows, cols, min(p.tile.k, k_extent));

  wait_for_earlier_kernels();
  // Negative turns only fill the pipeline.
#pragma unroll 1
  for (int k = (1 - kStreamingStages) * p.tile.k, shift = 0; k < k_extent; k += p.tile.k) {
    if (k >= 0) {
      detail::wait_for_copies<kStreamingStages - 2>();
      __syncthreads();
    }
    const int ahead = k + (kStreamingStages - 1) * p.tile.k;
    const int stage_k = min(p.tile.k, k_extent - ahead);
    if ((ahead == 0 || stage_k == p.tile.k) && ahead + stage_k <= p.plain_k - start) {
      copier.load_async(shared + shift);
    } else if (stage_k > 0) {
      panel_a(shift, ahead).template load_async<kStreamingThreads>({1, rows, stage_k});
      panel_b(shift, ahead).template load_async<kStreamingThreads>({1, stage_k, cols});
    }
    detail::close_copy_group();
    shift = shift + kStageBytes == kStagedBytes ? 0 : shift + kStageBytes;
    if (k >= 0 && group < groups)
      unit.accumulate(readers, shift, min(p.tile.k, k_extent - k), group, groups);
  }

  launch_dependents();
  auto* const sums = reinterpret_cast<Wide<T>*>(shared);
  __syncthreads();
  if (group < groups) {
    for_each_sum(
        unit, [&](int row, int col, auto sum) { sums[(group * rows + row) * cols + col] = sum; });
  }
  __syncthreads();
  finish_tile<T>(p.out, sums, groups, tile.matrix, top, left, rows, cols);
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  const PanelLayout a(launch.a, launch.staging.a, launch.batch, launch.m, launch.k);
  const PanelLayout b(launch.b, launch.staging.b, launch.batch, launch.k, launch.n);
  const auto plain_k = [&](const PanelLayout& operand, int64_t k_stride) -> int {
    if (!operand.ends_inside_a_vector()) return launch.k;
    return k_stride == 0 ? 0 : launch.k - kVectorBytes / operand.size;
  };
  const Params params{a,
                      b,
                      launch.out,
                      TileOrder(launch, launch.tile.m, launch.tile.n),
                      int(launch.m),
                      int(launch.n),
                      int(launch.k),
                      launch.slices,
                      int(launch.slice_k),
                      std::min(plain_k(a, a.view.col_stride), plain_k(b, b.view.row_stride)),
                      launch.tile};
  static DeviceFunction function(gemm<Row>, kStagedBytes);
  return function.launch({params.order.count(), kStreamingThreads, kStagedBytes}, &params,
                         launch.device, launch.stream);
}

}  // namespace cutlass_ops::streaming
