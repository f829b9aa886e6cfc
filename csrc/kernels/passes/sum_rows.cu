#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256, kLoadsInFlight = 4;

template <class T, int kAtOnce>
__global__ void __launch_bounds__(kThreads) sum(const RowSums job) {
  constexpr int kRun = RowSums::kRun;
  const int64_t start = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kRun;
  const int64_t row = start / job.cols, col = start - row * job.cols;
  wait_for_earlier_kernels();
  launch_dependents();
  if (row >= job.rows) return;
  Vector<float, kRun> total{};
  for (int first = 0; first < job.terms; first += kAtOnce) {
    Vector<float, kRun> runs[kAtOnce] = {};
    float factors[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t term = row * job.terms + first + i;
      const int64_t place = first + i >= job.terms ? -1 : job.places ? job.places[term] : row;
      if (place < 0) continue;
      runs[i] = load_wide<T, kRun>(job.source, place * job.cols + col);
      factors[i] = job.factors[term];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kRun; ++i) {
      total.values[i % kRun] += runs[i / kRun].values[i % kRun] * factors[i / kRun];
    }
  }
  store_wide<T, kRun>(job.target, start, total);
}

}  // namespace

cudaError_t sum_rows(const RowSums& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[2][2] = {{sum<f16, 1>, sum<f16, kLoadsInFlight>},
                                           {sum<bf16, 1>, sum<bf16, kLoadsInFlight>}};
  const unsigned blocks = ceil_div(job.rows * job.cols, kThreads * RowSums::kRun);
  return functions[job.target.dtype == DType::bf16][job.terms > 1].launch({blocks, kThreads}, &job,
                                                                          device, stream);
}

}  // namespace cutlass_ops
