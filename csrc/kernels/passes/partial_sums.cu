#include <algorithm>

#include "kernels/common/lanes.cuh"
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/block.h"

namespace cutlass_ops {
namespace {

constexpr int kSide = 32;

struct Params {
  PartialSums jobs[kMaxSegments];
  int cols;
};

// Each warp takes every 32nd row of 32 columns. Then each adds up one column of what they found.
__global__ void __launch_bounds__(kSide* kSide) add_partials(const Params p) {
  __shared__ float found[kSide][kSide + 1];
  const PartialSums job = blockIdx.y == 0 ? p.jobs[0] : blockIdx.y == 1 ? p.jobs[1] : p.jobs[2];
  const int first = blockIdx.x * kSide;
  wait_for_earlier_kernels();
  launch_dependents();
  float sum = 0;
  if (first + threadIdx.x < p.cols) {
#pragma unroll 8
    for (int row = threadIdx.y; row < job.rows; row += kSide)
      sum += job.partials[int64_t(row) * p.cols + first + threadIdx.x];
  }
  found[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  sum =
      across_lanes<kSide>(found[threadIdx.x][threadIdx.y], [](float x, float y) { return x + y; });
  const int col = first + threadIdx.y;
  if (threadIdx.x > 0 || col >= p.cols) return;
  if (job.sums.dtype == DType::f32) static_cast<f32*>(job.sums.data)[col] = sum;
  if (job.sums.dtype == DType::f16) static_cast<f16*>(job.sums.data)[col] = f16(sum);
  if (job.sums.dtype == DType::bf16) static_cast<bf16*>(job.sums.data)[col] = bf16(sum);
}

}  // namespace

bool has_block_passes() {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, add_partials) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

cudaError_t add_partial_sums(const PartialSums (&jobs)[kMaxSegments], int cols, int device,
                             cudaStream_t stream) {
  static DeviceFunction function(add_partials);
  Params params{{}, cols};
  const unsigned count =
      std::copy_if(jobs, std::end(jobs), params.jobs, [](auto& own) { return own.sums.data; }) -
      params.jobs;
  if (count == 0) return cudaSuccess;
  return function.launch({dim3(ceil_div(cols, kSide), count), dim3(kSide, kSide)}, &params, device,
                         stream);
}

}  // namespace cutlass_ops
