// A tile on CUDA cores, for the grouped products that the Hopper kernel does not serve. It reads
// any strides in place.
#pragma once

#include <algorithm>

#include "kernels/common/groups.cuh"
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"

namespace cutlass_ops::plain {

constexpr int kThreadsAcross = 16, kThreads = kThreadsAcross * kThreadsAcross;

struct Params : Domain {
  View a, b;
  Output out;
  Groups groups;
  int64_t slice_k, tiles, tiles_m, tiles_n;
  int slices;
};

// Some rows of `view`, by some values of K, with zeros past their ends.
template <class T, int kSide, int kDepth>
__device__ void stage(Wide<T> (&staged)[kDepth][kSide + 1], const View& view, int64_t matrix,
                      int64_t first, int64_t end, int64_t k, int64_t k_end) {
  const bool along_k = view.col_stride == 1;
  for (int index = threadIdx.x; index < kSide * kDepth; index += kThreads) {
    const int row = along_k ? index / kDepth : index % kSide;
    const int col = along_k ? index % kDepth : index / kSide;
    const bool inside = first + row < end && k + col < k_end;
    staged[col][row] = inside ? Wide<T>(*address_of<T>(view, matrix, first + row, k + col)) : 0;
  }
}

template <class T, int kSide, int kDepth>
__global__ void __launch_bounds__(kThreads) gemm(const __grid_constant__ Params p) {
  constexpr int kOwn = kSide / kThreadsAcross;
  __shared__ Wide<T> of_a[kDepth][kSide + 1], of_b[kDepth][kSide + 1];
  const int down = threadIdx.x / kThreadsAcross, across = threadIdx.x % kThreadsAcross;
  GroupWalk walk(p.groups, p.grouped);
  wait_for_earlier_kernels();

  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const int64_t n0 = tile % p.tiles_n * kSide, tile_row = tile / p.tiles_n;
    int64_t m0 = tile_row % p.tiles_m * kSide, m_end = p.m;
    int64_t out_matrix = tile_row / p.tiles_m, matrix = out_matrix / p.slices;
    int64_t k = out_matrix % p.slices * p.slice_k, k_end = min(k + p.slice_k, p.k);
    Output out = p.out;
    if (p.grouped == Grouped::in_k) {
      const Group group = walk.find(matrix);
      k = group.begin, k_end = group.end;
    } else if (p.grouped == Grouped::in_m) {
      const Group group = walk.find(tile_row);
      if (group.units == 0) break;
      m0 = group.begin + (tile_row - group.first_unit) * kSide, m_end = group.end;
      matrix = out_matrix = group.index;
      if (group.index == p.batch) k_end = 0, out.c.data = nullptr;
    }

    Wide<T> sums[kOwn][kOwn] = {};
    for (; k < k_end; k += kDepth) {
      __syncthreads();
      stage<T, kSide>(of_a, p.a, matrix, m0, m_end, k, k_end);
      stage<T, kSide>(of_b, p.b, matrix, n0, p.n, k, k_end);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i) {
        // Summed apart from the total, which keeps rounding errors of a long K small.
        Wide<T> part = 0;
#pragma unroll
        for (int step = 0; step < kDepth; ++step) {
          part += of_a[step][i / kOwn * kThreadsAcross + down] *
                  of_b[step][i % kOwn * kThreadsAcross + across];
        }
        sums[i / kOwn][i % kOwn] += part;
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      const int64_t row = m0 + i / kOwn * kThreadsAcross + down;
      const int64_t col = n0 + i % kOwn * kThreadsAcross + across;
      if (row < m_end && col < p.n) finish<T>(out, out_matrix, row, col, sums[i / kOwn][i % kOwn]);
    }
  }
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  static_assert(Row::kTileM == Row::kTileN);
  const Groups groups(launch, Row::kTileM);
  const int64_t tiles_m = ceil_div(launch.m, Row::kTileM),
                tiles_n = ceil_div(launch.n, Row::kTileN);
  const int64_t tile_rows = launch.grouped == Grouped::in_m
                                ? groups.most_units_in_m()
                                : launch.batch * launch.slices * tiles_m;
  const Params params{launch,  launch.a,       transposed(launch.b), launch.out,
                      groups,  launch.slice_k, tile_rows * tiles_n,  tiles_m,
                      tiles_n, launch.slices};
  const unsigned blocks = std::min<int64_t>(params.tiles, 1 << 24);
  static DeviceFunction function(gemm<typename Row::Element, Row::kTileM, Row::kTileK>);
  return function.launch({blocks, kThreads}, &params, launch.device, launch.stream);
}

}  // namespace cutlass_ops::plain
