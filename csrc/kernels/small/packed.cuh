// Many small matrices, or a strip of a long one, with all of K: a block copies its operands in at
// once, a thread or a warp computes each unit, and the results leave as whole vectors.
#pragma once

#include "kernels/pdl.cuh"
#include "kernels/runtime.h"
#include "kernels/small/unit.cuh"

namespace cutlass_ops::packed {

struct Params {
  PanelLayout a, b, d;
  View c;
  double alpha, beta;
  int64_t batch;
  int m, n, k;
  Tile tile;
  cutlass::FastDivmod tiles_m, tiles_n, units_m, units_n;
};

template <class Out, class Unit>
__device__ __forceinline__ void stage_sums(Unit& unit, const SharedMatrix& d) {
  for_each_sum(unit, [&](int row, int col, auto sum) {
    *reinterpret_cast<Out*>(d.data + row * d.row_pitch + col * d.col_pitch) = Out(sum);
  });
}

template <class Row>
__global__ void __launch_bounds__(kPackedThreads, Row::kBlocksPerSm)
    gemm(const __grid_constant__ Params p) {
  using T = typename Row::Element;
  extern __shared__ __align__(16) char shared[];
  admit_next_kernel();

  int rest, tile_m, tile_n, group;
  p.tiles_n(rest, tile_n, blockIdx.x);
  p.tiles_m(group, tile_m, rest);
  const int64_t first = int64_t(group) * p.tile.matrices;
  const int top = tile_m * p.tile.m, left = tile_n * p.tile.n;
  const int matrices = min(int64_t(p.tile.matrices), p.batch - first);
  const int rows = min(p.tile.m, p.m - top), cols = min(p.tile.n, p.n - left);
  const Panel a(p.a, shared, first, top, 0), b(p.b, shared + p.a.image.bytes, first, 0, left);
  const Panel d(p.d, shared + p.a.image.bytes + p.b.image.bytes, first, top, left);

  wait_for_earlier_kernels();
  a.load_async<kPackedThreads>(matrices, rows, p.k);
  b.load_async<kPackedThreads>(matrices, p.k, cols);
  close_copy_group();
  wait_for_copies<0>();
  __syncthreads();

  const int units = matrices * p.units_m.divisor * p.units_n.divisor;
  for (int index = threadIdx.x / kLanesOf<Row>; index < units; index += kPackedThreads / kLanesOf<Row>) {
    int matrix, unit_m, unit_n;
    p.units_n(rest, unit_n, index);
    p.units_m(matrix, unit_m, rest);
    UnitOf<Row> unit{{unit_m, p.units_m.divisor, rows}, {unit_n, p.units_n.divisor, cols}};
    unit.accumulate(a[matrix], b[matrix], p.k, 0, 1);

    if (p.alpha != 1) for_each_sum(unit, [&](int, int, auto& sum) { sum *= Wide<T>(p.alpha); });
    if (p.c.data) {
      for_each_sum(unit, [&](int row, int col, auto& sum) {
        const int64_t offset = offset_of(p.c, first + matrix, top + row, left + col);
        sum += Wide<T>(p.beta) * load_wide<T, 1>(p.c, offset).values[0];
      });
    }
    if (p.d.image.bytes == 0) {
      for_each_sum(unit, [&](int row, int col, auto sum) {
        store_wide<T, 1>(p.d.view, offset_of(p.d.view, first + matrix, top + row, left + col), {{sum}});
      });
    } else if (holds_wide<T>(p.d.view)) {
      stage_sums<Wide<T>>(unit, d[matrix]);
    } else {
      stage_sums<T>(unit, d[matrix]);
    }
  }
  __syncthreads();
  d.store<kPackedThreads>(matrices, rows, cols);
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  const Tile& tile = launch.tile;
  const int tiles_m = ceil_div(launch.m, tile.m), tiles_n = ceil_div(launch.n, tile.n);
  const Params params{{launch.a, launch.staging.a},
                      {launch.b, launch.staging.b},
                      {launch.out.d, launch.staging.d},
                      launch.out.c,
                      launch.out.alpha,
                      launch.out.beta,
                      launch.batch,
                      int(launch.m),
                      int(launch.n),
                      int(launch.k),
                      tile,
                      tiles_m,
                      tiles_n,
                      int(ceil_div(tile.m, Row::kTileM)),
                      int(ceil_div(tile.n, Row::kTileN))};
  const unsigned blocks = ceil_div(launch.batch, tile.matrices) * tiles_m * tiles_n;
  static DeviceFunction function(gemm<Row>, kStagedBytes);
  return function.launch({blocks, kPackedThreads, launch.staging.bytes()}, &params, launch.device,
                         launch.stream);
}

}  // namespace cutlass_ops::packed
