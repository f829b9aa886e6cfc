// Casts, places and adds up several small matrices in one launch. A thread takes four neighbours.
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/adapters.h"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256, kRun = 4;
// Many partial sums are shared among so many lanes, or else their latencies would add up.
constexpr int kSharers = 4, kFewSums = 8;

struct Job : Placement {
  uint32_t end;  // of its blocks
  int sharers;
  bool loads_vectors, stores_vectors;
};

struct Params {
  Job jobs[kMaxPlacements];
};

// Calls visit() with the view's pointer, as that of its dtype.
template <class Visit>
__device__ __forceinline__ void with_pointer(const View& view, Visit visit) {
  view.dtype == DType::f32   ? visit(static_cast<f32*>(view.data))
  : view.dtype == DType::f16 ? visit(static_cast<f16*>(view.data))
                             : visit(static_cast<bf16*>(view.data));
}

__global__ void __launch_bounds__(kThreads) place_matrices(const __grid_constant__ Params p) {
  int which = 0;
  while (blockIdx.x >= p.jobs[which].end) ++which;
  const Job& job = p.jobs[which];
  const uint32_t block = blockIdx.x - (which ? p.jobs[which - 1].end : 0);
  const bool is_shared = job.sharers > 1;
  const int apart = 32 / kSharers, sharer = is_shared ? threadIdx.x % 32 / apart : 0;
  const uint32_t index =
      is_shared ? block * (kThreads / kSharers) + threadIdx.x / 32 * apart + threadIdx.x % apart
                : block * kThreads + threadIdx.x;
  const uint32_t runs = ceil_div(job.cols, kRun);
  const int row = index / runs, col = index % runs * kRun;
  const int from_row = row - job.first_row, from_col = col - job.first_col;
  const bool has_source =
      from_row >= 0 && from_row < job.from_rows && from_col > -kRun && from_col < job.from_cols;
  wait_for_earlier_kernels();
  launch_dependents();

  Vector<float, kRun> sum{};
  if (has_source) {
    with_pointer(job.from, [&](const auto* data) {
      using Run = Vector<std::decay_t<decltype(*data)>, kRun>;
      data += offset_of(job.from, 0, from_row, from_col);
      if (job.loads_vectors) {
#pragma unroll 8
        for (int i = sharer; i < job.count; i += job.sharers)
          sum += convert<float>(*reinterpret_cast<const Run*>(data + i * job.from.batch_stride));
        return;
      }
      for (int i = sharer; i < job.count; i += job.sharers) {
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          if (from_col + j >= 0 && from_col + j < job.from_cols)
            sum.values[j] += float(data[offset_of(job.from, i, 0, j)]);
        }
      }
    });
  }
#pragma unroll
  for (float& own : sum.values) {
    for (int other = apart; other < 32 && is_shared; other *= 2)
      own += __shfl_xor_sync(~0u, own, other);
    own *= job.scale;
  }
  if (row >= job.rows || sharer > 0) return;
  with_pointer(job.to, [&](auto* data) {
    using T = std::decay_t<decltype(*data)>;
    data += offset_of(job.to, 0, row, col);
    if (job.stores_vectors) {
      *reinterpret_cast<Vector<T, kRun>*>(data) = convert<T>(sum);
      return;
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      if (col + j < job.cols) data[j] = T(sum.values[j]);
    }
  });
}

}  // namespace

cudaError_t place(const Placement* jobs, int count, int device, cudaStream_t stream) {
  static DeviceFunction function(place_matrices);
  Params params{};
  uint32_t blocks = 0;
  for (int i = 0; i < count; ++i) {
    const Placement& own = jobs[i];
    Job& job = params.jobs[i];
    static_cast<Placement&>(job) = own;
    job.sharers = own.count > kFewSums ? kSharers : 1;
    job.end = blocks += ceil_div(own.rows * ceil_div(own.cols, kRun) * job.sharers, kThreads);
    job.loads_vectors = rows_aligned(own.from, kRun) && (own.first_col | own.from_cols) % kRun == 0;
    job.stores_vectors = rows_aligned(own.to, kRun) && own.cols % kRun == 0;
  }
  return blocks ? function.launch({blocks, kThreads}, &params, device, stream) : cudaSuccess;
}

}  // namespace cutlass_ops
