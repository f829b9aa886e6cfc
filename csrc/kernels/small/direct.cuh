// One thread, or a few lanes, for each element of the result, reading any strides in place.
// It has the shortest path from launch to result, and no limit on extents.
#pragma once

#include <algorithm>

#include "core/staging.h"
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"

namespace cutlass_ops::direct {

constexpr int kThreads = kDirectThreads, kLoadsInFlight = kDirectLoadsInFlight;

// Not a whole Launch: each cache line of parameters that is read adds to the latency.
struct Params : Domain {
  View a, b;
  Output out;
  int64_t slice_k, elements;
  int slices, lanes_log2;
};

template <class T>
__global__ void __launch_bounds__(kThreads) gemm(const Params p) {
  const int lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int per_block = kThreads >> p.lanes_log2;

  for (int64_t first = int64_t(blockIdx.x) * per_block; first < p.elements;
       first += int64_t(gridDim.x) * per_block) {
    const uint64_t element = first + (threadIdx.x >> p.lanes_log2);
    const bool inside = element < p.elements;
    const uint64_t flat_row = element / p.n, sliced = flat_row / p.m, matrix = sliced / p.slices;
    const int64_t col = element - flat_row * p.n, row = flat_row - sliced * p.m;
    const int64_t start = (sliced - matrix * p.slices) * p.slice_k;
    const T* a = address_of<T>(p.a, matrix, row, start + lane);
    const T* b = address_of<T>(p.b, matrix, start + lane, col);
    const int64_t step_a = lanes * p.a.col_stride, step_b = lanes * p.b.row_stride;
    int left = inside ? min(p.slice_k, p.k - start) - lane : 0;
    const int64_t in_c = offset_of(p.out.c, sliced, row, col),
                  in_d = offset_of(p.out.d, sliced, row, col);

    // The index arithmetic above overlaps the previous kernel, and the read of c those of a and b.
    wait_once_computed(a, b, in_c, in_d, left, p.out.d.data);
    // Not sooner, or a long chain of calls would all be resident, waiting, in this one's way.
    launch_dependents();
    const bool writes = inside && lane == 0;
    Wide<T> c = 0, sum = 0;
    if (writes && p.out.c.data) c = load_wide<T, 1>(p.out.c, in_c).values[0];
    for (; left > 0; left -= kLoadsInFlight * lanes) {
      T from_a[kLoadsInFlight], from_b[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, a += step_a, b += step_b) {
        from_a[i] = i * lanes < left ? *a : T(0.0f);
        from_b[i] = i * lanes < left ? *b : T(0.0f);
      }
      // Summed apart from the total, which keeps rounding errors of a long K small.
      Wide<T> part = 0;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) part += Wide<T>(from_a[i]) * Wide<T>(from_b[i]);
      sum += part;
    }
    for (int gap = lanes / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    if (writes) {
      store_wide<T, 1>(p.out.d, in_d, {{Wide<T>(p.out.alpha) * sum + Wide<T>(p.out.beta) * c}});
    }
  }
}

// The tile's K is the number of lanes that share an element: a power of two up to 32.
template <class Row>
cudaError_t launch(const Launch& launch) {
  const int64_t elements = launch.batch * launch.slices * launch.m * launch.n;
  const Params params{launch,         launch.a, launch.b,      launch.out,
                      launch.slice_k, elements, launch.slices, __builtin_ctz(launch.tile.k)};
  const unsigned blocks = std::min<int64_t>(ceil_div(elements, kThreads / launch.tile.k), 1 << 24);
  static DeviceFunction function(gemm<typename Row::Element>);
  return function.launch({blocks, kThreads}, &params, launch.device, launch.stream);
}

}  // namespace cutlass_ops::direct
