#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/dequantize.h"

namespace cutlass_ops {
namespace {

// A thread takes so many runs of eight values, whose loads are in flight together.
constexpr int kThreads = 256, kRuns = 4;

template <class T>
__global__ void __launch_bounds__(kThreads) dequantize_codes(const Dequantization p) {
  const int64_t first = int64_t(blockIdx.x) * kThreads * kRuns + threadIdx.x, runs = p.count / 8;
  wait_for_earlier_kernels();
  // Each lane has one level, which the others fetch by a shuffle.
  const float level = p.levels[threadIdx.x % 16];
  uint32_t codes[kRuns];
  float scales[kRuns];
  const auto run_at = [&](int i) { return min(first + i * kThreads, runs - 1); };
  const auto block_at = [&](int i) { return run_at(i) >> (p.block_log2 - 3); };
#pragma unroll
  for (int i = 0; i < kRuns; ++i) codes[i] = reinterpret_cast<const uint32_t*>(p.codes)[run_at(i)];
  if (p.outer_scales) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const float own = p.scale_levels[static_cast<const uint8_t*>(p.scales)[block_at(i)]];
      // Rounded twice, as bitsandbytes does.
      scales[i] = __fmul_rn(own, p.outer_scales[block_at(i) / kScalesInOuterBlock]) + *p.offset;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) scales[i] = static_cast<const float*>(p.scales)[block_at(i)];
  }
  launch_dependents();
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    Vector<uint32_t, 4> run;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto value = [&](int shift) {
        return __shfl_sync(~0u, level, codes[i] >> (8 * j + shift)) * scales[i];
      };
      run.values[j] = pack<T>(value(4), value(0));
    }
    if (first + i * kThreads < runs) static_cast<Vector<uint32_t, 4>*>(p.d.data)[run_at(i)] = run;
  }
}

}  // namespace

cudaError_t dequantize(const Dequantization& job, int device, cudaStream_t stream) {
  static DeviceFunction of_f16(dequantize_codes<f16>), of_bf16(dequantize_codes<bf16>);
  const Grid grid{dim3(ceil_div(job.count / 8, kThreads * kRuns)), kThreads};
  return (job.d.dtype == DType::f16 ? of_f16 : of_bf16).launch(grid, &job, device, stream);
}

}  // namespace cutlass_ops
