#include <algorithm>

#include "kernels/common/bound.cuh"
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;

struct Params {
  View partials;
  Output out;
  int64_t m, n, runs_per_row, runs;
  int slices;
  Vectorized vectorized;
  Bound bound;
};

// A thread takes a run of 16 bytes of sums. Along y, threads take turns at its slices.
template <class T>
__global__ void __launch_bounds__(kThreads) reduce_slices(const Params p) {
  constexpr int kRun = kVectorBytes / sizeof(Wide<T>);
  using Run = Vector<Wide<T>, kRun>;
  __shared__ Run shared[kThreads];

  launch_dependents();
  for (int64_t first = int64_t(blockIdx.x) * blockDim.x; first < p.runs;
       first += int64_t(gridDim.x) * blockDim.x) {
    const uint64_t run = first + threadIdx.x, flat_row = run / p.runs_per_row,
                   matrix = flat_row / p.m;
    const int64_t row = flat_row - matrix * p.m, col = (run - flat_row * p.runs_per_row) * kRun;
    const Wide<T>* start = address_of<Wide<T>>(p.partials, matrix * p.slices, row, col);
    int slices = run < p.runs ? p.slices : 0;

    wait_for_earlier_kernels();
    if (p.bound.end) {
      const uint32_t rows = p.bound.load();
      if (first >= rows * p.runs_per_row) return;
      slices = slices && row < rows ? p.bound.slices(rows) : 0;
    }
    Run sum{};
    for (int64_t slice = threadIdx.y; slice < slices; slice += kLoadsInFlight * blockDim.y) {
      Run terms[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int64_t own = slice + i * blockDim.y;
        if (own >= slices) continue;
        const Wide<T>* const source = start + own * p.partials.batch_stride;
        if (col + kRun <= p.n) {
          terms[i] = *reinterpret_cast<const Run*>(source);
        } else {
          // Nothing has written the padding of a row.
#pragma unroll
          for (int e = 0; e < kRun - 1; ++e) terms[i].values[e] = col + e < p.n ? source[e] : 0;
        }
      }
#pragma unroll
      for (const Run& term : terms) sum += term;
    }
    Run* mine = shared + threadIdx.y * blockDim.x + threadIdx.x;
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
      if (threadIdx.y < 2 * half && threadIdx.y >= half) *mine = sum;
      __syncthreads();
      if (threadIdx.y < half) sum += mine[half * blockDim.x];
    }
    if (threadIdx.y == 0 && run < p.runs) {
      finish_run<T, kRun>(p.out, p.vectorized, matrix, row, col, p.n, sum);
    }
    __syncthreads();
  }
}

}  // namespace

cudaError_t reduce(const Launch& launch, const View& partials) {
  const DType dtype = suits_gemm(launch.a.dtype) ? launch.a.dtype : launch.out.d.dtype;
  const int run = kVectorBytes / size_of(accumulator_of(dtype));
  const int64_t runs_per_row = ceil_div(launch.n, run);
  const int64_t runs = launch.batch * launch.m * runs_per_row;
  const Params params{partials,
                      launch.out,
                      launch.m,
                      launch.n,
                      runs_per_row,
                      runs,
                      launch.slices,
                      vectorizable(launch.out, run),
                      launch.extras.bound ? Bound(launch) : Bound()};

  // int8 has slices even where a row must keep its bits, so their order cannot depend on M.
  const unsigned most_turns = launch.a.dtype == DType::i8 ? 1 : kThreads / 2;
  unsigned turns = 1;
  while (turns < most_turns && turns * kLoadsInFlight < launch.slices &&
         runs * turns < launch.sm_count * 1024) {
    turns *= 2;
  }
  const unsigned blocks = std::min<int64_t>(ceil_div(runs, kThreads / turns), 1 << 30);
#define CUTLASS_OPS_REDUCE(T, ...) reduce_slices<T>,
  static DeviceFunction by_dtype[] = {CUTLASS_OPS_GEMM_DTYPES(CUTLASS_OPS_REDUCE)};
  return by_dtype[int(dtype)].launch({blocks, dim3(kThreads / turns, turns)}, &params,
                                     launch.device, launch.stream);
}

// With no SMs to fill, threads never take turns at the slices.
cudaError_t add_up_rows(const View& partials, int rows, int64_t cols, float* sums, int device,
                        cudaStream_t stream) {
  Launch launch{{1, 1, cols}};
  launch.slices = rows;
  launch.out.d = {sums, 0, 1};
  launch.device = device;
  launch.stream = stream;
  return reduce(launch, {partials.data, 0, 1, partials.row_stride});
}

}  // namespace cutlass_ops
