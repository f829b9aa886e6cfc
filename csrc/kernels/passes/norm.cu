// A row stays in the registers of the threads along x, so each tensor is read once. A block takes
// many rows, and loads the next while it adds up this one.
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
// There are as many blocks as an H100 holds, on any card, so that the gain's sums are the same.
constexpr int kSms = 132;

constexpr int kMostGainBytes = kMostNormWidth * sizeof(float);
constexpr int kWarps = kMostThreads / 32;
// Two sets of two sums, in turn, so that a warp may go on to the next while others read this one.
__shared__ float of_warps[2][2][kWarps];

// Of what is normalized, of the result, and of what is added, which is never the widest.
template <class Element, Bits kX, Bits kY>
struct Types {
  static constexpr bool kIsNarrow = kX == Bits::narrow && kY == Bits::narrow;
  using T = Element;
  using X = Run<T, kX>;
  using Y = Run<T, kY>;
  using Branch = Run<T, kIsNarrow ? Bits::narrow : Bits::either>;
};

// A thread's runs of each of its rows. Past the last column they hold zeros.
class Rows {
 public:
  __device__ explicit Rows(const NormJob& job) : job_(job) {}

  const int64_t step = int64_t(gridDim.x) * blockDim.y;
  int64_t row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;

  // The same for all threads of a block.
  __device__ bool are_left() const { return row - threadIdx.y < job_.rows; }
  __device__ int col(int run) const { return first_col_ + run * 32 * kRunLength; }
  __device__ bool has(int run) const { return col(run) < job_.cols; }

  template <class Run>
  __device__ __forceinline__ void load(Run (&runs)[kRuns], const View& view, int64_t at) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      runs[run] = {};
      if (view.data && at < job_.rows && has(run))
        runs[run].load(view, at * view.row_stride + first_col_ + run * 32 * kRunLength);
    }
  }

  template <class Run>
  __device__ __forceinline__ Floats store(const View& view, int run, const Floats& values) const {
    return row < job_.rows && has(run)
               ? Run::store(view, row * view.row_stride + first_col_ + run * 32 * kRunLength,
                            values)
               : values;
  }

  // Into shared memory, since the registers are full.
  template <class T>
  __device__ __forceinline__ void load_gains() const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (threadIdx.y > 0) break;
      const Floats found = has(run) ? gains_at<T>(job_.gain, col(run), job_.offset) : Floats{};
      const float* const v = found.values;
      gains_of(run, 0) = {v[0], v[1], v[2], v[3]}, gains_of(run, 1) = {v[4], v[5], v[6], v[7]};
    }
    __syncthreads();
  }

  __device__ __forceinline__ Floats gains(int run) const {
    const float4 low = gains_of(run, 0), high = gains_of(run, 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  // Turns each thread's sums into their means over the row.
  template <int kCount>
  __device__ __forceinline__ void average(float (&sums)[kCount]) {
    const auto add = [](float x, float y) { return x + y; };
    const int warps = blockDim.x / 32, first = threadIdx.y * warps, lane = threadIdx.x % kWarps;
    turn_ ^= 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = across_lanes<32>(sums[i], add);
      if (threadIdx.x % 32 == 0) of_warps[turn_][i][first + threadIdx.x / 32] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums[i] = across_lanes<kWarps>(lane < warps ? of_warps[turn_][i][first + lane] : 0.f, add) *
                inverse_;
  }

  // Takes its mean from x, and gives that of the threads' `other` sums.
  __device__ __forceinline__ float center(Floats (&x)[kRuns], float other = 0) {
    float means[] = {0, other};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) means[0] += x[i % kRuns].values[i / kRuns];
    average(means);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      x[i % kRuns].values[i / kRuns] -= has(i % kRuns) ? means[0] : 0;
    return means[1];
  }

 private:
  __device__ static float4& gains_of(int run, int half) {
    extern __shared__ float4 all_gains[];
    return all_gains[(2 * run + half) * blockDim.x + threadIdx.x];
  }

  const NormJob& job_;
  const int first_col_ = (threadIdx.x / 32 * 32 * kRuns + threadIdx.x % 32) * kRunLength;
  const float inverse_ = 1.f / job_.cols;
  int turn_ = 0;
};

// With a chain of additions for each run.
__device__ __forceinline__ float sum_of_squares(const Floats (&x)[kRuns]) {
  float sums[kRuns] = {};
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    for (const float own : x[run].values) sums[run] += own * own;
  }
  return sums[0] + sums[1];
}

template <class Types, bool kAdds>
__global__ void __launch_bounds__(kMostThreads, Types::kIsNarrow && !kAdds ? 2 : 1)
    norm_forward(const __grid_constant__ NormForward p) {
  const bool adds_first = kAdds && p.stream.data;
  // With a stream, the residual has the dtype of what is normalized.
  const View &first = adds_first ? p.residual : p.x, &second = adds_first ? p.x : p.residual;
  Rows rows(p);
  typename Types::X next[kRuns];
  typename Types::Branch next_branch[kRuns];
  const auto load = [&](int64_t row) {
    rows.load(next, first, row);
    if constexpr (kAdds) rows.load(next_branch, second, row);
  };
  wait_for_earlier_kernels();
  load(rows.row);
  rows.load_gains<typename Types::T>();
  for (; rows.are_left(); rows.row += rows.step) {
    Floats x[kRuns], branch[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      x[run] = next[run].widened(first);
      if constexpr (kAdds) branch[run] = next_branch[run].widened(second);
    }
    load(rows.row + rows.step);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if constexpr (kAdds) {
        if (!adds_first) break;
        for (int i = 0; i < kRunLength; ++i) x[run].values[i] += p.scale * branch[run].values[i];
        // The rounded stream is what the backward pass will see.
        x[run] = rows.store<typename Types::X>(p.stream, run, x[run]);
      }
    }
    if (p.centers) rows.center(x);
    float squares[] = {sum_of_squares(x)};
    rows.average(squares);
    const float factor = rsqrtf(squares[0] + p.eps);
    if (p.factors) {
      if (threadIdx.x == 0 && rows.row < p.rows) p.factors[rows.row] = factor;
      continue;
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats gains = rows.gains(run);
      for (int i = 0; i < kRunLength; ++i)
        x[run].values[i] = __fmul_rn(x[run].values[i] * factor, gains.values[i]);
      if (kAdds && !adds_first) x[run] += branch[run];
      rows.store<typename Types::Y>(p.y, run, x[run]);
    }
  }
  launch_dependents();
}

// Adds up what the block's rows of threads found for each column.
__device__ __forceinline__ void store_partials(const NormBackward& p, const Rows& rows,
                                               const Floats (&dgain)[kRuns]) {
  __shared__ Floats found[kRuns][kLeastThreads];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (threadIdx.y > 0) found[run][threadIdx.y * blockDim.x + threadIdx.x] = dgain[run];
  }
  __syncthreads();
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (threadIdx.y > 0 || !rows.has(run)) continue;
    Floats sum = dgain[run];
#pragma unroll 1
    for (int row = 1; row < blockDim.y; ++row) sum += found[run][row * blockDim.x + threadIdx.x];
    *reinterpret_cast<Floats*>(p.partials + int64_t(blockIdx.x) * p.cols + rows.col(run)) = sum;
  }
}

template <class Types>
__global__ void __launch_bounds__(kMostThreads)
    norm_backward(const __grid_constant__ NormBackward p) {
  Rows rows(p);
  typename Types::X next_x[kRuns], dstream[kRuns];
  typename Types::Y next_dy[kRuns];
  Floats dgain[kRuns] = {};
  wait_for_earlier_kernels();
  rows.load(next_x, p.x, rows.row);
  rows.load(next_dy, p.dy, rows.row);
  rows.load(dstream, p.dstream, rows.row);
  rows.load_gains<typename Types::T>();
  for (; rows.are_left(); rows.row += rows.step) {
    Floats x[kRuns], dy[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      x[run] = next_x[run].widened(p.x), dy[run] = next_dy[run].widened(p.dy);
    rows.load(next_x, p.x, rows.row + rows.step);
    rows.load(next_dy, p.dy, rows.row + rows.step);
    const auto sum_of_grads = [&](auto factor_at) {
      float sums[kRuns] = {};
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Floats gains = rows.gains(run);
        for (int i = 0; i < kRunLength; ++i)
          sums[run] += dy[run].values[i] * factor_at(run, i) * gains.values[i];
      }
      return sums[0] + sums[1];
    };
    const float mean = p.centers ? rows.center(x, sum_of_grads([](int, int) { return 1.f; })) : 0;
    float means[] = {sum_of_squares(x),
                     sum_of_grads([&](int run, int i) { return x[run].values[i]; })};
    rows.average(means);
    // Past the last row, an eps of 0 would put NaN in the gain's gradient.
    const float factor = rows.row < p.rows ? rsqrtf(means[0] + p.eps) : 0,
                along = means[1] * factor;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats gains = rows.gains(run);
      Floats dx = dstream[run].widened(p.dstream);
      for (int i = 0; i < kRunLength; ++i) {
        const float normalized = x[run].values[i] * factor;
        dgain[run].values[i] += dy[run].values[i] * normalized;
        dx.values[i] +=
            factor * (fmaf(dy[run].values[i], gains.values[i], -mean) - normalized * along);
      }
      rows.store<typename Types::X>(p.dx, run, dx);
      if (!p.dbranch.data) continue;
      for (float& own : dx.values) own *= p.scale;
      rows.store<typename Types::Branch>(p.dbranch, run, dx);
    }
    rows.load(dstream, p.dstream, rows.row + rows.step);
  }
  launch_dependents();
  if (p.partials) store_partials(p, rows, dgain);
}

Grid grid_of(const NormJob& job, int threads_of_an_sm) {
  const int across = round_up(ceil_div(job.cols, kPerThread), 32),
            down = std::max(1, kLeastThreads / across);
  const unsigned blocks =
      std::min<int64_t>(ceil_div(job.rows, down), kSms * (threads_of_an_sm / (across * down)));
  return {blocks, dim3(across, down), int(across * kPerThread * sizeof(float))};
}

// Calls `launch` with the Types that suit.
template <class Launch>
cudaError_t with_types(bool is_bf16, const View& x, const View& y, Launch launch) {
  const auto of = [&](auto zero) {
    using T = decltype(zero);
    constexpr Bits kNarrow = Bits::narrow, kWide = Bits::wide;
    if (x.dtype == DType::f32)
      return y.dtype == DType::f32 ? launch(Types<T, kWide, kWide>{})
                                   : launch(Types<T, kWide, kNarrow>{});
    return y.dtype == DType::f32 ? launch(Types<T, kNarrow, kWide>{})
                                 : launch(Types<T, kNarrow, kNarrow>{});
  };
  return is_bf16 ? of(bf16{}) : of(f16{});
}

}  // namespace

cudaError_t normalize(const NormForward& job, int device, cudaStream_t stream) {
  const bool is_bf16 = any_holds(DType::bf16, {job.x, job.residual, job.y, job.gain}),
             adds = job.residual.data;
  return with_types(is_bf16, job.stream.data ? job.stream : job.x, job.y, [&](auto types) {
    static DeviceFunction functions[] = {{norm_forward<decltype(types), false>, kMostGainBytes},
                                         {norm_forward<decltype(types), true>, kMostGainBytes}};
    const int threads = kMostThreads * (types.kIsNarrow && !adds ? 2 : 1);
    return functions[adds].launch(grid_of(job, threads), &job, device, stream);
  });
}

int partial_rows(const NormBackward& job) { return grid_of(job, kMostThreads).blocks.x; }

cudaError_t normalize(const NormBackward& job, int device, cudaStream_t stream) {
  return with_types(any_holds(DType::bf16, {job.x, job.dy, job.dbranch, job.gain}), job.x, job.dy,
                    [&](auto types) {
                      static DeviceFunction function(norm_backward<decltype(types)>,
                                                     kMostGainBytes);
                      return function.launch(grid_of(job, kMostThreads), &job, device, stream);
                    });
}

}  // namespace cutlass_ops
