// A block takes a row. It reads it once for the two totals, and once for the loss. The gradient of
// KL(teacher, student) is known by then, and any other takes a third read.
#include "kernels/common/lanes.cuh"
#include "kernels/common/logits.cuh"
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/divergence.h"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256, kRun = 4, kRunsInFlight = 4;
constexpr float kLn2 = 1 / kLog2E, kLowest = -1e30f;
using Run = Vector<float, kRun>;

enum class Kind { forward_kl, reverse_kl, mixture };

template <class Merge>
__device__ float across_block(float value, Merge merge) {
  __shared__ float of_warps[kThreads / 32];
  value = across_lanes<32>(value, merge);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes<kThreads / 32>(of_warps[threadIdx.x % (kThreads / 32)], merge);
}

__device__ float block_sum(float value) {
  return across_block(value, [](float x, float y) { return x + y; });
}

// One head's logits of a row, in base 2, and their total.
class Distribution {
 public:
  __device__ Distribution(const Divergence::Head& head, int row)
      : sums_(address_of<float>(head.sums, 0, row, 0)), scale_(head.scale), cap_(head.cap) {}

  __device__ Run load(int col) const { return *reinterpret_cast<const Run*>(sums_ + col); }

  // -inf past the `count` that are left.
  __device__ void to_logits(Run& run, int count) const {
    if (cap_ > 0) {
      for (float& own : run.values) own = Logits<true>(scale_, cap_)(own);
    } else {
      for (float& own : run.values) own = Logits<false>(scale_, cap_)(own);
    }
    for (int i = 1; i < kRun; ++i) run.values[i] = i < count ? run.values[i] : -INFINITY;
  }

  __device__ void add(const Run& logits) {
    float most = most_;
    for (const float own : logits.values) most = fmaxf(most, own);
    total_ *= fast_exp2(most_ - most);
    for (const float own : logits.values) total_ += fast_exp2(own - most);
    most_ = most;
  }

  __device__ void finish_total() {
    const float most = across_block(most_, [](float x, float y) { return fmaxf(x, y); });
    log_total_ = log2f(block_sum(total_ * exp2f(most_ - most)));
    most_ = most;
  }

  __device__ float log_of(float logit) const { return (logit - most_) - log_total_; }
  __device__ float slope(float logit) const {
    return cap_ > 0 ? Logits<true>(scale_, cap_).slope(logit) : 1;
  }

 private:
  const float* const sums_;
  const float scale_, cap_;
  float most_ = kLowest, total_ = 0, log_total_ = 0;
};

// A probability of 0 hides any factor.
__device__ float weighted(float probability, float value) {
  return probability > 0 ? probability * value : probability;
}

// Both take a number of at most 0. Near it they are series, and so keep five digits of a small
// result.
constexpr float kSeriesFrom = -0.125f;

__device__ float fast_expm1(float x) {
  const float series = x * (1 + x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f)))));
  return x > kSeriesFrom ? series : fast_exp2(x * kLog2E) - 1;
}

__device__ float fast_log1p(float x) {
  const float tail = 1 / 4.f - x * (1 / 5.f - x * (1 / 6.f));
  const float series = x * (1 - x * (1 / 2.f - x * (1 / 3.f - x * tail)));
  return x > kSeriesFrom ? series : __logf(1 + x);
}

// One word's part. The gradient of its logit is `pull`, less its probability times the row's pull.
// No part of the loss is negative, and an error in either total changes it only to second order.
template <Kind kKind>
struct Word {
  __device__ __forceinline__ Word(float log_s, float log_t, float beta)
      : student(fast_exp2(log_s)) {
    const float teacher = fast_exp2(log_t), gap = log_t == log_s ? 0 : (log_t - log_s) * kLn2;
    if constexpr (kKind == Kind::forward_kl) {
      pull = student - teacher;
      loss = weighted(teacher, gap) + pull;
    } else if constexpr (kKind == Kind::reverse_kl) {
      pull = weighted(student, -gap);
      loss = pull + (teacher - student);
    } else {
      // The logarithm of the larger probability over the mixture's.
      const float lead = -fast_log1p((gap > 0 ? 1 - beta : beta) * fast_expm1(-fabsf(gap)));
      pull = (1 - beta) * weighted(student, lead - fmaxf(gap, 0));
      loss = pull + beta * weighted(teacher, lead + fminf(gap, 0));
    }
  }

  float student, pull, loss;
};

template <class T, Kind kKind>
__global__ void __launch_bounds__(kThreads, 3) diverge_rows(const Divergence p) {
  const int row = blockIdx.x;
  T* const gradient = p.gradient.data ? address_of<T>(p.gradient, 0, row, 0) : nullptr;
  wait_for_earlier_kernels();
  launch_dependents();
  if (const int end = p.bound ? *p.bound : p.rows; row >= end) {
    if (!gradient || row >= round_up(end, kBoundStep)) return;
    for (int col = threadIdx.x * kRun; col < p.cols; col += kThreads * kRun)
      *reinterpret_cast<uint2*>(gradient + col) = {};
    return;
  }
  Distribution student(p.student, row), teacher(p.teacher, row);
  const auto for_each_run = [&](auto visit) {
#pragma unroll 1
    for (int first = threadIdx.x * kRun; first < p.cols; first += kRunsInFlight * kThreads * kRun) {
      Run s[kRunsInFlight], t[kRunsInFlight];
#pragma unroll
      for (int i = 0; i < kRunsInFlight; ++i) {
        const int col = first + i * kThreads * kRun;
        if (col < p.cols) s[i] = student.load(col), t[i] = teacher.load(col);
      }
#pragma unroll
      for (int i = 0; i < kRunsInFlight; ++i) {
        const int col = first + i * kThreads * kRun;
        if (col >= p.cols) break;
        student.to_logits(s[i], p.cols - col), teacher.to_logits(t[i], p.cols - col);
        visit(col, s[i], t[i]);
      }
    }
  };
  for_each_run([&](int, const Run& s, const Run& t) { student.add(s), teacher.add(t); });
  student.finish_total(), teacher.finish_total();

  const float outer = p.student.scale * (p.row_grads ? p.row_grads[row] : 1);
  float loss = 0, pull = 0, entropy = 0;
  const auto take = [&](bool sums, bool stores, int col, const Run& s, const Run& t) {
    float found[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float log_s = student.log_of(s.values[i]);
      const Word<kKind> word(log_s, teacher.log_of(t.values[i]), p.beta);
      if (sums) loss += word.loss, entropy -= weighted(word.student, log_s);
      if (sums && kKind != Kind::forward_kl) pull += word.pull;
      if (stores) found[i] = outer * (word.pull - word.student * pull) * student.slope(s.values[i]);
    }
    if (stores && gradient) {
      *reinterpret_cast<uint2*>(gradient + col) = {pack<T>(found[0], found[1]),
                                                   pack<T>(found[2], found[3])};
    }
  };
  for_each_run([&](int col, const Run& s, const Run& t) {
    take(true, kKind == Kind::forward_kl, col, s, t);
  });
  loss = block_sum(loss), entropy = block_sum(entropy);
  if (threadIdx.x == 0) p.losses[row] = loss < 0 ? 0 : loss, p.entropies[row] = entropy * kLn2;
  if (kKind == Kind::forward_kl || !gradient) return;
  pull = block_sum(pull);
  for_each_run([&](int col, const Run& s, const Run& t) { take(false, true, col, s, t); });
}

template <class T>
DeviceFunction& divergence_of(float beta) {
  static DeviceFunction forward(diverge_rows<T, Kind::forward_kl>),
      reverse(diverge_rows<T, Kind::reverse_kl>), mixture(diverge_rows<T, Kind::mixture>);
  return beta == 0 ? forward : beta == 1 ? reverse : mixture;
}

}  // namespace

cudaError_t diverge(const Divergence& job, int device, cudaStream_t stream) {
  auto& function = job.gradient.dtype == DType::f16 ? divergence_of<f16>(job.beta)
                                                    : divergence_of<bf16>(job.beta);
  return function.launch({unsigned(job.rows), kThreads}, &job, device, stream);
}

}  // namespace cutlass_ops
