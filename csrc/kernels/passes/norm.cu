// A row stays in the registers of the threads along x, so each tensor is read once.
#include <algorithm>

#include "kernels/common/lanes.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/block.h"
#include "kernels/passes/run.cuh"

namespace cutlass_ops {
namespace {

constexpr int kRuns = 2, kPerThread = kRuns * kRunLength;
constexpr int kMostThreads = kMostNormWidth / kPerThread, kLeastThreads = 256;
// A backward pass has as many blocks as an H100 holds, on any card, so that its sums are the same.
constexpr int kSms = 132;

// Adds up each of kCount values over the threads of a row.
template <int kCount>
class RowAdder {
 public:
  __device__ __forceinline__ void add_up(float (&values)[kCount]) {
    // Two sets in turn, so that a warp may go on to the next sum while others read this one.
    __shared__ float of_warps[2][kMostThreads / 32][kCount];
    const int warps = blockDim.x / 32;
    auto* const row = of_warps[turn_ ^= 1] + threadIdx.y * warps;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = across_lanes<32>(values[i], [](float x, float y) { return x + y; });
      if (threadIdx.x % 32 == 0) row[threadIdx.x / 32][i] = values[i];
      values[i] = 0;
    }
    __syncthreads();
    for (int warp = 0; warp < warps; ++warp) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += row[warp][i];
    }
  }

 private:
  int turn_ = 0;
};

// A thread's runs of one row.
struct Place {
  int64_t row;
  const NormJob& job;

  __device__ int col(int run) const { return (run * blockDim.x + threadIdx.x) * kRunLength; }
  __device__ int64_t in(const View& view, int run) const {
    return row * view.row_stride + col(run);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_run(Visit visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (row < job.rows && col(run) < job.cols) visit(run);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void center(Floats (&x)[kRuns], RowAdder<kCount>& adder) const {
    float sums[kCount] = {};
    for_each_run([&](int run) {
      for (const float own : x[run].values) sums[0] += own;
    });
    adder.add_up(sums);
    const float mean = sums[0] / job.cols;
    for_each_run([&](int run) {
      for (float& own : x[run].values) own -= mean;
    });
  }
};

template <class T, bool kMayBeWide>
__global__ void __launch_bounds__(kMostThreads, 2) norm_forward(const NormForward p) {
  using Run = Run<T, kMayBeWide>;
  const Place at{int64_t(blockIdx.x) * blockDim.y + threadIdx.y, p};
  Run given[kRuns], residual[kRuns];
  Floats x[kRuns];
  RowAdder<1> adder;
  wait_for_earlier_kernels();
  at.for_each_run([&](int run) {
    given[run].load(p.x, at.in(p.x, run));
    if (p.residual.data) residual[run].load(p.residual, at.in(p.residual, run));
  });
  launch_dependents();
  at.for_each_run([&](int run) {
    x[run] = given[run].widened(p.x);
    if (!p.stream.data) return;
    Floats sum = residual[run].widened(p.residual);
    for (int i = 0; i < kRunLength; ++i) sum.values[i] += p.scale * x[run].values[i];
    // The rounded stream is what the backward pass will see.
    x[run] = Run::store(p.stream, at.in(p.stream, run), sum);
  });
  if (p.centers) at.center(x, adder);
  float squares[1] = {};
  at.for_each_run([&](int run) {
    for (const float own : x[run].values) squares[0] += own * own;
  });
  adder.add_up(squares);
  const float factor = rsqrtf(squares[0] / p.cols + p.eps);
  at.for_each_run([&](int run) {
    Floats y = gains_at<T>(p.gain, at.col(run), p.offset);
    for (int i = 0; i < kRunLength; ++i) y.values[i] *= x[run].values[i] * factor;
    if (p.residual.data && !p.stream.data) y += residual[run].widened(p.residual);
    Run::store(p.y, at.in(p.y, run), y);
  });
}

// Adds up what the block's rows of threads found for each column.
__device__ void store_partials(const NormBackward& p, const Floats (&dgain)[kRuns]) {
  __shared__ Floats found[kRuns][kMostThreads];
#pragma unroll
  for (int run = 0; run < kRuns; ++run)
    found[run][threadIdx.y * blockDim.x + threadIdx.x] = dgain[run];
  __syncthreads();
  if (threadIdx.y > 0) return;
  const Place at{0, p};
  at.for_each_run([&](int run) {
    Floats sum = dgain[run];
    for (int row = 1; row < blockDim.y; ++row) sum += found[run][row * blockDim.x + threadIdx.x];
    *reinterpret_cast<Floats*>(p.partials + int64_t(blockIdx.x) * p.cols + at.col(run)) = sum;
  });
}

template <class T, bool kMayBeWide>
struct BackwardRow {
  Run<T, kMayBeWide> x[kRuns], dy[kRuns], dstream[kRuns];

  __device__ __forceinline__ BackwardRow(const NormBackward& p, int64_t row) {
    const Place at{row, p};
    at.for_each_run([&](int run) {
      x[run].load(p.x, at.in(p.x, run));
      dy[run].load(p.dy, at.in(p.dy, run));
      if (p.dstream.data) dstream[run].load(p.dstream, at.in(p.dstream, run));
    });
  }
};

template <class T, bool kMayBeWide>
__global__ void __launch_bounds__(kMostThreads) norm_backward(const NormBackward p) {
  using Run = Run<T, kMayBeWide>;
  using Row = BackwardRow<T, kMayBeWide>;
  Floats dgain[kRuns] = {};
  RowAdder<3> adder;
  const int64_t step = int64_t(gridDim.x) * blockDim.y;
  int64_t first = int64_t(blockIdx.x) * blockDim.y;
  wait_for_earlier_kernels();
  // The next row loads during this one's sums, where the registers allow.
  Row next(p, kMayBeWide ? p.rows : first + threadIdx.y);
  for (; first < p.rows; first += step) {
    const Place at{first + threadIdx.y, p};
    const Row row = kMayBeWide ? Row(p, at.row) : next;
    if (!kMayBeWide) next = Row(p, at.row + step);
    Floats x[kRuns];
    at.for_each_run([&](int run) { x[run] = row.x[run].widened(p.x); });
    if (p.centers) at.center(x, adder);
    float sums[3] = {};
    at.for_each_run([&](int run) {
      const Floats dy = row.dy[run].widened(p.dy),
                   gain = gains_at<T>(p.gain, at.col(run), p.offset);
      for (int i = 0; i < kRunLength; ++i) {
        const float grad = dy.values[i] * gain.values[i];
        sums[0] += x[run].values[i] * x[run].values[i];
        sums[1] += grad * x[run].values[i];
        sums[2] += grad;
      }
    });
    adder.add_up(sums);
    const float factor = rsqrtf(sums[0] / p.cols + p.eps);
    const float along = sums[1] * factor / p.cols, mean = p.centers ? sums[2] / p.cols : 0;
    at.for_each_run([&](int run) {
      const Floats dy = row.dy[run].widened(p.dy),
                   gain = gains_at<T>(p.gain, at.col(run), p.offset);
      Floats dx = row.dstream[run].widened(p.dstream);
      for (int i = 0; i < kRunLength; ++i) {
        const float normalized = x[run].values[i] * factor;
        dgain[run].values[i] += dy.values[i] * normalized;
        dx.values[i] += factor * (dy.values[i] * gain.values[i] - mean - normalized * along);
      }
      if (p.dx.data) Run::store(p.dx, at.in(p.dx, run), dx);
      for (float& own : dx.values) own *= p.scale;
      if (p.dbranch.data) Run::store(p.dbranch, at.in(p.dbranch, run), dx);
    });
  }
  launch_dependents();
  if (p.partials) store_partials(p, dgain);
}

dim3 threads_of(const NormJob& job) {
  const unsigned across = round_up(ceil_div(job.cols, kPerThread), 32);
  return {across, std::max(1u, kLeastThreads / across)};
}

}  // namespace

cudaError_t normalize(const NormForward& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[][2] = {{norm_forward<f16, false>, norm_forward<f16, true>},
                                          {norm_forward<bf16, false>, norm_forward<bf16, true>}};
  RunTypes types;
  types.add({job.x, job.residual, job.stream, job.y});
  types.add_gain(job.gain);
  const dim3 threads = threads_of(job);
  return functions[types.is_bf16][types.has_wide].launch(
      {unsigned(ceil_div(job.rows, threads.y)), threads}, &job, device, stream);
}

int partial_rows(const NormBackward& job) {
  const dim3 threads = threads_of(job);
  return std::min<int64_t>(ceil_div(job.rows, threads.y),
                           kSms * (kMostThreads / (threads.x * threads.y)));
}

cudaError_t normalize(const NormBackward& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[][2] = {{norm_backward<f16, false>, norm_backward<f16, true>},
                                          {norm_backward<bf16, false>, norm_backward<bf16, true>}};
  RunTypes types;
  types.add({job.x, job.dy, job.dstream, job.dx, job.dbranch});
  types.add_gain(job.gain);
  return functions[types.is_bf16][types.has_wide].launch(
      {unsigned(partial_rows(job)), threads_of(job)}, &job, device, stream);
}

}  // namespace cutlass_ops
