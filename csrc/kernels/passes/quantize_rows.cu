// Quantizes with a scale for each whole row.
#include <algorithm>

#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/quantize.h"
#include "kernels/passes/quantized_run.cuh"

namespace cutlass_ops {
namespace {

using namespace quantizing;

constexpr int kThreads = 256, kMostRowThreads = 512;
constexpr int kAtOnce = 4;  // the runs that a thread has in flight
constexpr int kLongestShortRow = 32 * kAtOnce * kRun;

// A block reads its row twice, the second time from a cache.
template <class T>
__global__ void __launch_bounds__(kMostRowThreads)
    quantize_rows(const __grid_constant__ QuantizeJob job) {
  __shared__ uint32_t of_warps[kMostRowThreads / 32];
  const int64_t start = blockIdx.x * job.cols, apart = blockDim.x * kRun;
  const auto for_each_run = [&](auto visit) {
    for (int64_t first = threadIdx.x * kRun; first < job.cols; first += kAtOnce * apart) {
      Run<T> runs[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * apart < job.cols)
          runs[i] = run_at<T>(job.sources[0].data, start + first + i * apart);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(first + i * apart, runs[i].floats());
    }
  };
  wait_for_earlier_kernels();
  launch_dependents();

  uint32_t largest = 0;
  for_each_run([&](int64_t, const Floats& floats) {
#pragma unroll
    for (const float value : floats.values) largest = max(largest, magnitude_bits(value));
  });
  const int lane = threadIdx.x % 32;
  if (largest = largest_in_warp(largest); lane == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  largest = largest_in_warp(lane < blockDim.x / 32 ? of_warps[lane] : 0);
  const float scale = scale_for(largest, job.dtype), inverse = __frcp_rn(scale);
  const Quantized& result = job.results[0][0];
  if (threadIdx.x == 0) result.scales[blockIdx.x] = scale;
  for_each_run([&](int64_t col, const Floats& floats) {
    if (col >= job.cols) return;
    *reinterpret_cast<uint2*>(static_cast<char*>(result.data) + start + col) =
        narrowed(floats, inverse, job.dtype);
  });
}

// A block for each short row would take longer to start than to run. So blockDim.x lanes share a
// row, and a thread's kAtOnce runs come from as many rows as it takes to fill them.
template <class T, int kRunsOfRow>
__global__ void __launch_bounds__(kThreads)
    quantize_short_rows(const __grid_constant__ QuantizeJob job) {
  constexpr int kRows = kAtOnce / kRunsOfRow;
  const auto row_of = [&](int r) {
    return (int64_t(blockIdx.x) * kRows + r) * blockDim.y + threadIdx.y;
  };
  const auto for_each_run = [&](int r, auto visit) {
#pragma unroll
    for (int i = 0; i < kRunsOfRow; ++i) {
      const int col = (i * blockDim.x + threadIdx.x) * kRun;
      if (row_of(r) < job.rows && col < job.cols) visit(i, row_of(r) * job.cols + col);
    }
  };
  wait_for_earlier_kernels();
  launch_dependents();

  Run<T> runs[kRows][kRunsOfRow] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    for_each_run(
        r, [&](int i, int64_t offset) { runs[r][i] = run_at<T>(job.sources[0].data, offset); });
  }
  const Quantized& result = job.results[0][0];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    uint32_t largest = 0;
#pragma unroll
    for (const Run<T>& run : runs[r]) {
#pragma unroll
      for (const float value : run.floats().values) largest = max(largest, magnitude_bits(value));
    }
    for (int gap = blockDim.x / 2; gap > 0; gap /= 2)
      largest = max(largest, __shfl_xor_sync(~0u, largest, gap));
    const float scale = scale_for(largest, job.dtype), inverse = __frcp_rn(scale);
    if (threadIdx.x == 0 && row_of(r) < job.rows) result.scales[row_of(r)] = scale;
    for_each_run(r, [&](int i, int64_t offset) {
      *reinterpret_cast<uint2*>(static_cast<char*>(result.data) + offset) =
          narrowed(runs[r][i].floats(), inverse, job.dtype);
    });
  }
}

template <int kRunsOfRow>
cudaError_t launch_short_rows(const QuantizeJob& job, int device, cudaStream_t stream) {
  static DeviceFunction by_dtype[] = {quantize_short_rows<f16, kRunsOfRow>,
                                      quantize_short_rows<bf16, kRunsOfRow>,
                                      quantize_short_rows<f32, kRunsOfRow>};
  unsigned lanes = 1;
  while (lanes * kRunsOfRow * kRun < job.cols) lanes *= 2;
  const dim3 threads(lanes, kThreads / lanes);
  const unsigned blocks = ceil_div(job.rows, kAtOnce / kRunsOfRow * threads.y);
  return by_dtype[int(job.sources[0].dtype)].launch({blocks, threads}, &job, device, stream);
}

}  // namespace

cudaError_t quantize_by_rows(const QuantizeJob& job, int device, cudaStream_t stream) {
  static DeviceFunction by_dtype[] = {quantize_rows<f16>, quantize_rows<bf16>, quantize_rows<f32>};
  if (job.cols <= kLongestShortRow) {
    // Four lanes write a whole sector.
    return (job.cols < 4 * 2 * kRun         ? launch_short_rows<1>
            : job.cols < 4 * kAtOnce * kRun ? launch_short_rows<2>
                                            : launch_short_rows<kAtOnce>)(job, device, stream);
  }
  const unsigned threads =
      std::min<int64_t>(round_up(ceil_div(job.cols, 4 * kRun), 32), kMostRowThreads);
  return by_dtype[int(job.sources[0].dtype)].launch({unsigned(job.rows), threads}, &job, device,
                                                    stream);
}

}  // namespace cutlass_ops
