#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) scale(const ScaleJob job) {
  constexpr int kRun = ScaleJob::kRun;
  const int64_t start = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kRun;
  wait_for_earlier_kernels();
  launch_dependents();
  if (start >= job.elements) return;
  Vector<float, kRun> run = load_wide<T, kRun>(job.source, start);
  const float factor = job.factors[start / job.elements_per_factor];
  for (float& value : run.values) value *= factor;
  store_wide<T, kRun>(job.target, start, run);
}

}  // namespace

cudaError_t scale_rows(const ScaleJob& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[] = {scale<f16>, scale<bf16>};
  const unsigned blocks = ceil_div(job.elements, kThreads * ScaleJob::kRun);
  return functions[job.target.dtype == DType::bf16].launch({blocks, kThreads}, &job, device,
                                                           stream);
}

}  // namespace cutlass_ops
