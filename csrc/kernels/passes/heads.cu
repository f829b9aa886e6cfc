// Some lanes of a warp share one head of one token. Each has eight of the pairs that RoPE turns.
#include <algorithm>

#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/block.h"
#include "kernels/passes/run.cuh"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256;
// The heads that a lane takes. Backward they are more, to leave fewer partial sums.
constexpr int kForwardHeads = 2, kBackwardHeads = 8;

struct Params : HeadsJob {
  int lanes;                    // of a head, a power of two
  unsigned ends[kMaxSegments];  // of each part's blocks
};

// A lane's sixteen columns.
struct Columns {
  Floats runs[2];

  __device__ float& operator[](int i) { return runs[i / kRunLength].values[i % kRunLength]; }
};

struct Head {
  uint32_t outer, inner, head;

  __device__ int64_t in(const HeadsView& view) const {
    return outer * view.outer_stride + inner * view.inner_stride + head * view.head_stride;
  }
};

// The derivative is the transpose. It is the inverse only where cos^2 + sin^2 is 1.
template <bool kBackward, bool kInterleaved, bool kTablesOfPairs>
__device__ __forceinline__ void turn(Columns& x, Columns& cos, Columns& sin) {
#pragma unroll
  for (int pair = 0; pair < kRunLength; ++pair) {
    const int i = kInterleaved ? 2 * pair : pair, j = kInterleaved ? i + 1 : i + kRunLength;
    const int of_i = kTablesOfPairs ? pair : i, of_j = kTablesOfPairs ? pair : j;
    const float first = x[i], second = x[j];
    x[i] = first * cos[of_i] + second * (kBackward ? sin[of_j] : -sin[of_i]);
    x[j] = second * cos[of_j] + first * (kBackward ? -sin[of_i] : sin[of_j]);
  }
}

template <class T, bool kMayBeWide, bool kBackward>
class Lane {
  using Run = Run<T, kMayBeWide>;

 public:
  struct Loaded {
    Head head;
    bool is_inside;
    Run from[2], x[2];
  };

  __device__ Lane(const Params& p, const HeadsPart& part) : p_(p), part_(part) {
    const int turned = part.rotates ? p.rotary_width : p.width;
    const bool is_turned = kHeadStep * lane_ < turned;
    rotates_ = part.rotates && is_turned;
    const bool in_halves = is_turned && !(part.rotates && p.is_interleaved);
    cols_[0] = (in_halves ? kRunLength : kHeadStep) * lane_;
    cols_[1] = cols_[0] + (in_halves ? turned / 2 : kRunLength);
  }

  __device__ __forceinline__ Loaded load(uint32_t index) const {
    const uint32_t token = index / part_.heads, outer = token / p_.inner;
    Loaded found{{outer, token - outer * p_.inner, index - token * part_.heads},
                 has_columns() && outer < p_.outer};
    if (!found.is_inside) return found;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      found.from[run].load(part_.from, found.head.in(part_.from) + cols_[run]);
      if (kBackward && part_.normalizes)
        found.x[run].load(part_.x, found.head.in(part_.x) + cols_[run]);
    }
    return found;
  }

  __device__ __forceinline__ void finish(const Loaded& loaded) {
    Columns values = widened(loaded.from, part_.from);
    if (!kBackward && part_.normalizes) normalize(values);
    if (rotates_ && loaded.is_inside) rotate(values, loaded.head);
    if (kBackward && part_.normalizes)
      backpropagate(values, widened(loaded.x, part_.x), loaded.is_inside);
    if (!loaded.is_inside) return;
#pragma unroll
    for (int run = 0; run < 2; ++run)
      Run::store(part_.to, loaded.head.in(part_.to) + cols_[run], values.runs[run]);
  }

  // Adds up the gain's gradient over the block's heads.
  __device__ void store_partials(unsigned block) const {
    __shared__ Floats found[2 * kThreads];
    const int runs = p_.width / kRunLength;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      if (has_columns())
        found[threadIdx.x / p_.lanes * runs + cols_[run] / kRunLength] = dgain_.runs[run];
    }
    __syncthreads();
    for (int col = threadIdx.x; col < p_.width; col += kThreads) {
      float sum = 0;
      for (int head = 0; head < kThreads / p_.lanes; ++head)
        sum += found[head * runs + col / kRunLength].values[col % kRunLength];
      part_.partials[int64_t(block) * p_.width + col] = sum;
    }
  }

 private:
  __device__ bool has_columns() const { return kHeadStep * lane_ < p_.width; }

  __device__ __forceinline__ static Columns widened(const Run (&runs)[2], const HeadsView& view) {
    return {{runs[0].widened(view), runs[1].widened(view)}};
  }

  __device__ __forceinline__ Columns gains() const {
    if (!has_columns()) return {};
    return {{gains_at<T>(part_.gain, cols_[0], p_.offset),
             gains_at<T>(part_.gain, cols_[1], p_.offset)}};
  }

  __device__ __forceinline__ float mean_product(Columns& left, Columns& right) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kHeadStep; ++i) sum += left[i] * right[i];
    for (int gap = p_.lanes / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    return __fdividef(sum, p_.width);
  }

  __device__ __forceinline__ void normalize(Columns& x) const {
    Columns gain = gains();
    const float factor = rsqrtf(mean_product(x, x) + p_.eps);
#pragma unroll
    for (int i = 0; i < kHeadStep; ++i) x[i] = x[i] * factor * gain[i];
  }

  __device__ __forceinline__ void backpropagate(Columns& grad, Columns x, bool is_inside) {
    Columns gain = gains();
    const float squares = mean_product(x, x);
    // Past the last head, an eps of 0 would put NaN in the gain's gradient.
    const float factor = is_inside ? rsqrtf(squares + p_.eps) : 0;
#pragma unroll
    for (int i = 0; i < kHeadStep; ++i) {
      x[i] *= factor;
      dgain_[i] += grad[i] * x[i];
      grad[i] *= gain[i];
    }
    const float along = mean_product(grad, x);
#pragma unroll
    for (int i = 0; i < kHeadStep; ++i) grad[i] = factor * (grad[i] - x[i] * along);
  }

  // A token's heads share it, so most reads hit in L1.
  __device__ __forceinline__ Columns table(const HeadsView& view, const Head& head) const {
    Run runs[2];
#pragma unroll
    for (int run = 0; run < 2; ++run)
      runs[run].load(view,
                     head.in(view) + (p_.has_tables_of_pairs ? kRunLength * lane_ : cols_[run]));
    return widened(runs, view);
  }

  __device__ __forceinline__ void rotate(Columns& x, const Head& head) const {
    Columns cos = table(p_.cos, head), sin = table(p_.sin, head);
    if (p_.is_interleaved) {
      p_.has_tables_of_pairs ? turn<kBackward, true, true>(x, cos, sin)
                             : turn<kBackward, true, false>(x, cos, sin);
    } else {
      p_.has_tables_of_pairs ? turn<kBackward, false, true>(x, cos, sin)
                             : turn<kBackward, false, false>(x, cos, sin);
    }
  }

  const Params& p_;
  const HeadsPart& part_;
  const int lane_ = threadIdx.x & (p_.lanes - 1);
  int cols_[2];
  bool rotates_;
  Columns dgain_ = {};
};

template <class T, bool kMayBeWide, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBackward || kMayBeWide ? 2 : 3)
    rotate_heads(const __grid_constant__ Params p) {
  constexpr int kHeads = kBackward ? kBackwardHeads : kForwardHeads;
  const int index = (blockIdx.x >= p.ends[0]) + (blockIdx.x >= p.ends[1]);
  const unsigned block = blockIdx.x - (index ? p.ends[index - 1] : 0),
                 side_by_side = kThreads / p.lanes;
  const HeadsPart& part = p.parts[index];
  Lane<T, kMayBeWide, kBackward> lane(p, part);
  const uint32_t first = block * kHeads * side_by_side + threadIdx.x / p.lanes;
  wait_for_earlier_kernels();
  // The next head loads during this one's arithmetic, where the registers allow.
  constexpr bool kLoadsAhead = !(kBackward && kMayBeWide);
  auto next = lane.load(first);
#pragma unroll(kBackward ? 1 : kHeads)
  for (int done = 1; done <= kHeads; ++done) {
    const auto loaded = next;
    if (kLoadsAhead && done < kHeads) next = lane.load(first + done * side_by_side);
    lane.finish(loaded);
    if (!kLoadsAhead && done < kHeads) next = lane.load(first + done * side_by_side);
  }
  launch_dependents();
  if (kBackward && part.partials) lane.store_partials(block);
}

int lanes_of(const HeadsJob& job) {
  int lanes = 1;
  while (lanes * kHeadStep < job.width) lanes *= 2;
  return lanes;
}

template <bool kBackward>
DeviceFunction& function_for(RunTypes types) {
  static DeviceFunction functions[][2] = {
      {rotate_heads<f16, false, kBackward>, rotate_heads<f16, true, kBackward>},
      {rotate_heads<bf16, false, kBackward>, rotate_heads<bf16, true, kBackward>}};
  return functions[types.is_bf16][types.has_wide];
}

}  // namespace

int partial_rows(const HeadsJob& job, const HeadsPart& part) {
  const int of_block =
      kThreads / lanes_of(job) * (job.is_backward ? kBackwardHeads : kForwardHeads);
  return ceil_div(int64_t(job.outer) * job.inner * part.heads, of_block);
}

cudaError_t prepare_heads(const HeadsJob& job, int device, cudaStream_t stream) {
  Params params{job, lanes_of(job)};
  RunTypes types;
  types.add({job.cos, job.sin});
  unsigned blocks = 0;
  for (int i = 0; i < kMaxSegments; ++i) {
    const HeadsPart& part = job.parts[i];
    types.add({part.from, part.to, part.x});
    types.add_gain(part.gain);
    params.ends[i] = blocks += partial_rows(job, part);
  }
  if (blocks == 0) return cudaSuccess;
  return (job.is_backward ? function_for<true>(types) : function_for<false>(types))
      .launch({blocks, kThreads}, &params, device, stream);
}

}  // namespace cutlass_ops
