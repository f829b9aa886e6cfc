// Many small matrices, or a strip of a long one, with all of K: a block copies its operands in at
// once, a thread or a warp computes each unit, and the results leave as whole vectors.
#pragma once

#include "cutlass/fast_math.h"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/small/unit.cuh"

namespace cutlass_ops::packed {

template <class T>
struct Params {
  PanelLayout a, b, d;
  View c;
  Wide<T> alpha, beta;
  int64_t batch;
  int m, n, k;
  Tile tile;
  cutlass::FastDivmod tiles_m, tiles_n;
  SmallDivisor units_m, units_n;
};

// Spelled out, since the compiler would branch around each store.
template <class Value>
__device__ __forceinline__ void store_shared_if(bool condition, uint32_t address, Value value) {
#define CUTLASS_OPS_STORE_IF(type, constraint, Bits)                     \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared." type \
               " [%0], %1;}" ::"r"(address),                             \
               constraint(reinterpret_cast<Bits&>(value)), "r"(int(condition)))
  if constexpr (sizeof(Value) == 2) CUTLASS_OPS_STORE_IF("b16", "h", uint16_t);
  if constexpr (sizeof(Value) == 4) CUTLASS_OPS_STORE_IF("b32", "r", uint32_t);
  if constexpr (sizeof(Value) == 8) CUTLASS_OPS_STORE_IF("b64", "l", uint64_t);
#undef CUTLASS_OPS_STORE_IF
}

template <class Out, class Unit>
__device__ __forceinline__ void stage_sums(Unit& unit, const SharedMatrix& d) {
  const uint32_t corner = __cvta_generic_to_shared(d.data);
  for_each_place(unit, [&](int row, int col, auto sum, bool inside) {
    store_shared_if(inside, corner + row * d.row_pitch + col * d.col_pitch, Out(sum));
  });
}

template <class Row>
__global__ void __launch_bounds__(kPackedThreads, Row::kBlocksPerSm)
    gemm(const __grid_constant__ Params<typename Row::Element> p) {
  using T = typename Row::Element;
  extern __shared__ __align__(16) char shared[];

  int rest, tile_m, tile_n, group;
  p.tiles_n(rest, tile_n, blockIdx.x);
  p.tiles_m(group, tile_m, rest);
  const int64_t first = int64_t(group) * p.tile.matrices;
  const int top = tile_m * p.tile.m, left = tile_n * p.tile.n;
  const int matrices = min(int64_t(p.tile.matrices), p.batch - first);
  const int rows = min(p.tile.m, p.m - top), cols = min(p.tile.n, p.n - left);
  const Panel a(p.a, shared, first, top, 0), b(p.b, shared + p.a.smem.bytes, first, 0, left);
  const Panel d(p.d, shared + p.a.smem.bytes + p.b.smem.bytes, first, top, left);

  wait_for_earlier_kernels();
  a.load_async<kPackedThreads>({matrices, rows, p.k});
  b.load_async<kPackedThreads>({matrices, p.k, cols});
  detail::finish_copies();
  __syncthreads();

  const int units = matrices * p.units_m.value * p.units_n.value;
  for (int index = threadIdx.x / kLanesOf<Row>; index < units;
       index += kPackedThreads / kLanesOf<Row>) {
    int matrix, unit_m, unit_n;
    p.units_n.divide(index, rest, unit_n);
    p.units_m.divide(rest, matrix, unit_m);
    UnitOf<Row> unit{{unit_m, p.units_m.value, rows}, {unit_n, p.units_n.value, cols}};
    unit.accumulate(unit.readers_of(a[matrix], b[matrix]), 0, p.k, 0, 1);

#pragma unroll
    for (auto& row_sums : unit.sums) {
#pragma unroll
      for (auto& sum : row_sums) sum *= p.alpha;
    }
    if (p.c.data) {
      for_each_sum(unit, [&](int row, int col, auto& sum) {
        const int64_t offset = offset_of(p.c, first + matrix, top + row, left + col);
        sum = plus_c(sum, p.beta, load_wide<T, 1>(p.c, offset).values[0]);
      });
    }
    if (p.d.smem.bytes == 0) {
      for_each_sum(unit, [&](int row, int col, auto sum) {
        store_wide<T, 1>(p.d.view, offset_of(p.d.view, first + matrix, top + row, left + col),
                         {{sum}});
      });
    } else if (holds_wide<T>(p.d.view)) {
      stage_sums<Wide<T>>(unit, d[matrix]);
    } else {
      stage_sums<T>(unit, d[matrix]);
    }
  }
  launch_dependents();
  __syncthreads();
  d.store<kPackedThreads>({matrices, rows, cols});
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  const Tile& tile = launch.tile;
  const int tiles_m = ceil_div(launch.m, tile.m), tiles_n = ceil_div(launch.n, tile.n);
  using T = typename Row::Element;
  const Params<T> params{{launch.a, launch.staging.a, launch.batch, launch.m, launch.k},
                         {launch.b, launch.staging.b, launch.batch, launch.k, launch.n},
                         {launch.out.d, launch.staging.d, launch.batch, launch.m, launch.n},
                         launch.out.c,
                         Wide<T>(launch.out.alpha),
                         Wide<T>(launch.out.beta),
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
