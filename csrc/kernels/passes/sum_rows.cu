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

// A thread has kRuns * kTerms loads in flight, so none of them is converted where it is loaded.
// Where each source row makes several (kSpreads), L2 must keep the source: the grid takes one strip
// of columns at a time, and the target is not kept.
template <class Source, class T, int kRuns, int kTerms, bool kSpreads>
__global__ void __launch_bounds__(32 * kWarps, sizeof(Source) == 2 ? 4 : 3) sum(const Params p) {
  using Words = Vector<uint32_t, kRun * sizeof(Source) / 4>;
  const int64_t piece = int64_t(blockIdx.x) * kWarps + threadIdx.y;
  const int64_t row = kSpreads ? piece % p.rows : piece / p.pieces;
  const int64_t across = kSpreads ? piece / p.rows : piece % p.pieces;
  const int64_t col = across * kRuns * kWarpRun + threadIdx.x * kRun;
  wait_for_earlier_kernels();
  launch_dependents();
  if (row >= p.rows) return;
  const auto is_inside = [&](int run) { return col + run * kWarpRun < p.cols; };
  Vector<float, kRun> totals[kRuns] = {};
#pragma unroll 1
  for (int first = 0; first < p.terms; first += kTerms) {
    int64_t places[kTerms];
    float factors[kTerms];
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const int64_t term = row * p.terms + min(first + i, p.terms - 1);
      places[i] = p.places ? p.places[term] : row;
      factors[i] = p.factors ? p.factors[term] : 1;
    }
    Words loaded[kTerms][kRuns] = {};
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const bool counts = first + i < p.terms && places[i] >= 0;
      const Source* const from =
          static_cast<const Source*>(p.source.data) + places[i] * p.cols + col;
      if (!counts) factors[i] = 0;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (counts && is_inside(run))
          loaded[i][run] = *reinterpret_cast<const Words*>(from + run * kWarpRun);
      }
    }
#pragma unroll
    for (int i = 0; i < kTerms * kRuns; ++i) {
      Vector<Source, kRun> values;
      memcpy(&values, &loaded[i / kRuns][i % kRuns], sizeof(values));
#pragma unroll
      for (int j = 0; j < kRun; ++j)
        totals[i % kRuns].values[j] += float(values.values[j]) * factors[i / kRuns];
    }
  }
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int64_t offset = row * p.cols + col + run * kWarpRun;
    if (!is_inside(run)) continue;
    const Vector<T, kRun> values = convert<T>(totals[run]);
    uint4 words, *const to = reinterpret_cast<uint4*>(static_cast<T*>(p.target.data) + offset);
    memcpy(&words, &values, sizeof(words));
    kSpreads ? __stcs(to, words) : void(*to = words);
  }
}

template <int kRuns, int kTerms, bool kSpreads = false>
cudaError_t launch(const RowSums& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[][2] = {
      {sum<f16, f16, kRuns, kTerms, kSpreads>, sum<bf16, bf16, kRuns, kTerms, kSpreads>},
      {sum<f32, f16, kRuns, kTerms, kSpreads>, sum<f32, bf16, kRuns, kTerms, kSpreads>}};
  const Params params{job, ceil_div(job.cols, kRuns * kWarpRun)};
  const Grid grid{unsigned(ceil_div(job.rows * params.pieces, kWarps)), dim3(32, kWarps)};
  return functions[job.source.dtype == DType::f32][job.target.dtype == DType::bf16].launch(
      grid, &params, device, stream);
}

}  // namespace

cudaError_t sum_rows(const RowSums& job, int device, cudaStream_t stream) {
  if (job.terms > 1) return launch<2, 2>(job, device, stream);
  return (job.places ? launch<2, 1, true> : launch<4, 1>)(job, device, stream);
}

}  // namespace cutlass_ops
