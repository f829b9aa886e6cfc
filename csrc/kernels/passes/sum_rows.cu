#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops {
namespace {

constexpr int kWarps = 8, kRun = RowSums::kRun, kWarpRun = 32 * kRun;

struct Params : RowSums {
  int64_t pieces;  // of a row, each for one warp
};

// A thread has kRuns * kTerms loads in flight.
template <class T, int kRuns, int kTerms>
__global__ void __launch_bounds__(32 * kWarps) sum(const Params p) {
  const int64_t piece = int64_t(blockIdx.x) * kWarps + threadIdx.y, row = piece / p.pieces;
  const int64_t col = (piece - row * p.pieces) * kRuns * kWarpRun + threadIdx.x * kRun;
  wait_for_earlier_kernels();
  launch_dependents();
  if (row >= p.rows) return;
  const auto is_inside = [&](int run) { return col + run * kWarpRun < p.cols; };
  Vector<float, kRun> totals[kRuns] = {};
  for (int first = 0; first < p.terms; first += kTerms) {
    Vector<float, kRun> loaded[kTerms][kRuns] = {};
    float factors[kTerms] = {};
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const int64_t term = row * p.terms + first + i;
      const int64_t place = first + i >= p.terms ? -1 : p.places ? p.places[term] : row;
      if (place < 0) continue;
      factors[i] = p.factors[term];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int64_t offset = place * p.cols + col + run * kWarpRun;
        if (is_inside(run)) loaded[i][run] = load_wide<T, kRun>(p.source, offset);
      }
    }
#pragma unroll
    for (int i = 0; i < kTerms * kRuns * kRun; ++i) {
      const int term = i / (kRuns * kRun), run = i / kRun % kRuns;
      totals[run].values[i % kRun] += loaded[term][run].values[i % kRun] * factors[term];
    }
  }
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int64_t offset = row * p.cols + col + run * kWarpRun;
    if (is_inside(run))
      *reinterpret_cast<Vector<T, kRun>*>(static_cast<T*>(p.target.data) + offset) =
          convert<T>(totals[run]);
  }
}

template <int kRuns, int kTerms>
cudaError_t launch(const RowSums& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[] = {sum<f16, kRuns, kTerms>, sum<bf16, kRuns, kTerms>};
  const Params params{job, ceil_div(job.cols, kRuns * kWarpRun)};
  const Grid grid{unsigned(ceil_div(job.rows * params.pieces, kWarps)), dim3(32, kWarps)};
  return functions[job.target.dtype == DType::bf16].launch(grid, &params, device, stream);
}

}  // namespace

cudaError_t sum_rows(const RowSums& job, int device, cudaStream_t stream) {
  return (job.terms > 1 ? launch<1, 4> : launch<4, 1>)(job, device, stream);
}

}  // namespace cutlass_ops
