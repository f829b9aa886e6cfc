// Some lanes of a warp take some heads of one token. Each lane has eight columns of every head, and
// keeps their gains, cosines and sines in registers.
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/block.h"
#include "kernels/passes/run.cuh"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256, kHeads = 8;

struct Params : HeadsJob {
  int lanes;                    // of a head, a power of two
  unsigned ends[kMaxSegments];  // of each part's blocks
};

template <class T, Bits kBits, bool kBackward>
class Lane {
  using Values = Run<T, kBits>;
  static constexpr int kInFlight = kBits == Bits::narrow ? 4 : 2;

 public:
  __device__ Lane(const Params& p, const HeadsPart& part, unsigned block) : p_(p), part_(part) {
    const uint32_t turns = (part.heads + kHeads - 1) / kHeads,
                   index = block * (kThreads / p.lanes) + threadIdx.x / p.lanes;
    const uint32_t token = index / turns;
    outer_ = token / p.inner, inner_ = token - outer_ * p.inner,
    first_ = (index - token * turns) * kHeads;
    count_ = outer_ < p.outer && col_ < p.width ? min(kHeads, part.heads - first_) : 0;
  }

  __device__ __forceinline__ void run() {
    int64_t from = offset_in(part_.from), x = offset_in(part_.x), to = offset_in(part_.to);
#pragma unroll 1
    for (int done = 0; done < min(kHeads, part_.heads); done += kInFlight) {
      Values given[kInFlight], saved[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight;
           ++i, from += part_.from.head_stride, x += part_.x.head_stride) {
        if (done + i < count_) given[i].load(part_.from, from);
        if (done + i < count_ && kBackward && part_.normalizes) saved[i].load(part_.x, x);
      }
      if (done == 0 && count_ > 0) load_factors();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, to += part_.to.head_stride) {
        Floats values = given[i].widened(part_.from);
        if (!kBackward && part_.normalizes) normalize(values);
        if (part_.rotates) rotate(values);
        if (kBackward && part_.normalizes)
          backpropagate(values, saved[i].widened(part_.x), done + i < count_);
        if (done + i < count_) Values::store(part_.to, to, values);
      }
    }
  }

  // Adds up the gain's gradient over the block's heads.
  __device__ void store_partials(unsigned block) const {
    __shared__ Floats found[kThreads];
    found[threadIdx.x] = dgain_;
    __syncthreads();
    if (threadIdx.x >= p_.width) return;
    float sum = 0;
#pragma unroll 4
    for (int thread = threadIdx.x / kRunLength; thread < kThreads; thread += p_.lanes)
      sum += found[thread].values[threadIdx.x % kRunLength];
    part_.partials[int64_t(block) * p_.width + threadIdx.x] = sum;
  }

 private:
  __device__ int64_t of_token(const HeadsView& view) const {
    return outer_ * view.outer_stride + inner_ * view.inner_stride;
  }
  __device__ int64_t offset_in(const HeadsView& view) const {
    return of_token(view) + first_ * view.head_stride + col_;
  }

  // For the eight columns from `col` on.
  __device__ __forceinline__ Floats table_at(const HeadsView& table, int col) const {
    if (!p_.has_tables_of_pairs) return floats_at<T>(table, of_token(table) + col);
    if (!p_.is_interleaved)
      return floats_at<T>(table, of_token(table) + (col < half_ ? col : col - half_));
    const Floats pairs = floats_at<T>(table, of_token(table) + col / (2 * kRunLength) * kRunLength);
    Floats found;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i)
      found.values[i] = col % (2 * kRunLength) ? pairs.values[4 + i / 2] : pairs.values[i / 2];
    return found;
  }

  // The sines get their signs. The derivative is the transpose, in which a column takes its
  // partner's. That is the inverse only where cos^2 + sin^2 is 1.
  __device__ __forceinline__ void load_factors() {
    if (part_.normalizes) gain_ = gains_at<T>(part_.gain, col_, p_.offset);
    if (!part_.rotates || !is_turned_) return;
    const int col = kBackward && !p_.is_interleaved ? col_ + to_partner_ : col_;
    const Floats sin = table_at(p_.sin, col);
    cos_ = table_at(p_.cos, col_);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const int own = i ^ kBackward;
      sin_.values[i] = p_.is_interleaved ? (own % 2 ? sin.values[own] : -sin.values[own])
                                         : (col < half_ ? -sin.values[i] : sin.values[i]);
    }
  }

  __device__ __forceinline__ void rotate(Floats& x) const {
    Floats partners;
    if (p_.is_interleaved) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) partners.values[i] = x.values[i ^ 1];
    } else {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i)
        partners.values[i] = __shfl_sync(~0u, x.values[i], threadIdx.x + to_partner_ / kRunLength);
    }
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (is_turned_)
        x.values[i] =
            fmaf(x.values[i], cos_.values[i], __fmul_rn(partners.values[i], sin_.values[i]));
    }
  }

  __device__ __forceinline__ float mean_product(const Floats& left, const Floats& right) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) sum = fmaf(left.values[i], right.values[i], sum);
#pragma unroll
    for (int gap = 16; gap > 0; gap /= 2) {
      const float other = __shfl_xor_sync(~0u, sum, gap);
      if (gap < p_.lanes) sum += other;
    }
    return __fmul_rn(sum, inverse_);
  }

  __device__ __forceinline__ void normalize(Floats& x) const {
    const float factor = rsqrtf(mean_product(x, x) + p_.eps);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) x.values[i] = x.values[i] * factor * gain_.values[i];
  }

  __device__ __forceinline__ void backpropagate(Floats& dy, const Floats& x, bool is_inside) {
    Floats grad;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) grad.values[i] = dy.values[i] * gain_.values[i];
    const float squares = mean_product(x, x), products = mean_product(grad, x);
    // Past the last head, an eps of 0 would put NaN in the gain's gradient.
    const float factor = is_inside ? rsqrtf(squares + p_.eps) : 0, along = products * factor;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const float normalized = x.values[i] * factor;
      dgain_.values[i] += dy.values[i] * normalized;
      dy.values[i] = factor * (grad.values[i] - normalized * along);
    }
  }

  const Params& p_;
  const HeadsPart& part_;
  const int col_ = (threadIdx.x & (p_.lanes - 1)) * kRunLength, half_ = p_.rotary_width / 2;
  const int to_partner_ = col_ < half_ ? half_ : -half_;
  const bool is_turned_ = col_ < p_.rotary_width;
  const float inverse_ = 1.f / p_.width;
  uint32_t outer_, inner_;
  int first_, count_;  // of its heads
  Floats gain_ = {}, cos_ = {}, sin_ = {}, dgain_ = {};
};

template <class T, Bits kBits, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBackward ? 2 : 3)
    rotate_heads(const __grid_constant__ Params p) {
  const int index = (blockIdx.x >= p.ends[0]) + (blockIdx.x >= p.ends[1]);
  const unsigned block = blockIdx.x - (index ? p.ends[index - 1] : 0);
  const HeadsPart part = p.parts[index];
  Lane<T, kBits, kBackward> lane(p, part, block);
  wait_for_earlier_kernels();
  lane.run();
  launch_dependents();
  if (kBackward && part.partials) lane.store_partials(block);
}

int lanes_of(const HeadsJob& job) {
  int lanes = 1;
  while (lanes * kRunLength < job.width) lanes *= 2;
  return lanes;
}

template <bool kBackward>
DeviceFunction& function_for(bool is_bf16, bool has_wide) {
  static DeviceFunction functions[][2] = {
      {rotate_heads<f16, Bits::narrow, kBackward>, rotate_heads<f16, Bits::either, kBackward>},
      {rotate_heads<bf16, Bits::narrow, kBackward>, rotate_heads<bf16, Bits::either, kBackward>}};
  return functions[is_bf16][has_wide];
}

}  // namespace

int partial_rows(const HeadsJob& job, const HeadsPart& part) {
  return ceil_div(int64_t(job.outer) * job.inner * ceil_div(part.heads, kHeads),
                  kThreads / lanes_of(job));
}

cudaError_t prepare_heads(const HeadsJob& job, int device, cudaStream_t stream) {
  Params params{job, lanes_of(job)};
  bool is_bf16 = any_holds(DType::bf16, {job.cos, job.sin}), has_wide = false;
  unsigned blocks = 0;
  for (int i = 0; i < kMaxSegments; ++i) {
    const HeadsPart& part = job.parts[i];
    is_bf16 |= any_holds(DType::bf16, {part.from, part.to}) || any_holds(DType::bf16, {part.gain});
    has_wide |= any_holds(DType::f32, {part.from, part.to});
    params.ends[i] = blocks += partial_rows(job, part);
  }
  if (blocks == 0) return cudaSuccess;
  return (job.is_backward ? function_for<true> : function_for<false>)(is_bf16, has_wide)
      .launch({blocks, kThreads}, &params, device, stream);
}

}  // namespace cutlass_ops
