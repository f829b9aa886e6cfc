#include "kernels/common/lanes.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/experts.h"
#include "kernels/passes/run.cuh"

namespace cutlass_ops {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// A block's run of the slots.
class Slots {
 public:
  __device__ explicit Slots(const SlotSort& job) : p_(job) {}

  // All threads call visit(slot, key) together. The key is an expert, the one after the last for
  // none, or -1 past the slots.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const int64_t each = round_up(ceil_div(p_.count, gridDim.x), kThreads);
    const int64_t end = min((blockIdx.x + 1) * each, int64_t{p_.count});
    for (int64_t first = blockIdx.x * each; first < end; first += kThreads) {
      const int64_t slot = first + threadIdx.x;
      visit(int(slot), slot < end ? int(min(uint64_t(p_.ids[slot]), uint64_t(p_.experts))) : -1);
    }
  }

  __device__ void count_into(int* counts) const {
    for (int key = threadIdx.x; key <= p_.experts; key += kThreads) counts[key] = 0;
    __syncthreads();
    for_each([&](int, int key) {
      if (key >= 0) atomicAdd(counts + key, 1);
    });
    __syncthreads();
  }

 private:
  const SlotSort& p_;
};

__global__ void __launch_bounds__(kThreads) count_slots(const __grid_constant__ SlotSort p) {
  extern __shared__ int counts[];
  wait_for_earlier_kernels();
  launch_dependents();
  Slots(p).count_into(counts);
  for (int key = threadIdx.x; key <= p.experts; key += kThreads)
    p.scratch[blockIdx.x * (p.experts + 1) + key] = counts[key];
}

// Turns each key's total into the end of its slots, and adds its start to the block's cursor.
__device__ void find_starts(const SlotSort& p, int* totals, int* cursors) {
  const int lane = threadIdx.x;
  for (int first = 0, before = 0; first <= p.experts; first += 32) {
    const int key = first + lane, size = key <= p.experts ? round_up(totals[key], p.step) : 0;
    int end = size;
    for (int gap = 1; gap < 32; gap *= 2) end += __shfl_up_sync(~0u, end, gap) * (lane >= gap);
    end += before;
    if (key <= p.experts) totals[key] += end - size, cursors[key] += end - size;
    if (key < p.experts && blockIdx.x == 0) p.offsets[key] = end;
    before = __shfl_sync(~0u, end, 31);
  }
}

__global__ void __launch_bounds__(kThreads) place_slots(const __grid_constant__ SlotSort p) {
  extern __shared__ int totals[];
  const int keys = p.experts + 1, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int* const cursors = totals + keys;
  wait_for_earlier_kernels();
  launch_dependents();
  if (gridDim.x == 1) Slots(p).count_into(totals);
  for (int key = threadIdx.x; key < keys; key += kThreads) {
    int earlier = 0, all = 0;
#pragma unroll 16
    for (int block = 0; block < gridDim.x; ++block) {
      const int own = gridDim.x == 1 ? totals[key] : p.scratch[block * keys + key];
      all += own, earlier += block < blockIdx.x ? own : 0;
    }
    totals[key] = all, cursors[key] = earlier;
  }
  __syncthreads();
  if (warp == 0) find_starts(p, totals, cursors);
  __syncthreads();

  Slots(p).for_each([&](int slot, int key) {
    const uint32_t alike = __match_any_sync(~0u, key);
    const int leader = __ffs(alike) - 1;
    int place = 0;
    for (int turn = 0; turn < kWarps; ++turn) {
      if (turn == warp && lane == leader && key >= 0)
        place = cursors[key], cursors[key] += __popc(alike);
      __syncthreads();
    }
    place = __shfl_sync(~0u, place, leader) + __popc(alike & ((1u << lane) - 1));
    if (key >= 0) p.places[slot] = key < p.experts ? place : -1;
    if (key >= 0 && (key < p.experts || p.step == 1))
      p.slots[place] = slot, p.tokens[place] = slot / p.top;
  });
  if (p.step == 1) return;
  const auto pad = [&](int64_t first, int64_t end, int stride) {
    for (int64_t place = first + threadIdx.x; place < end; place += stride)
      p.slots[place] = 0, p.tokens[place] = -1;
  };
  for (int key = blockIdx.x; key < p.experts; key += gridDim.x)
    pad(totals[key], round_up(totals[key], p.step), kThreads);
  pad(round_up(totals[p.experts - 1], p.step) + blockIdx.x * kThreads, p.all_places,
      gridDim.x * kThreads);
}

// A warp takes a slot.
template <class T>
__global__ void __launch_bounds__(kThreads) dot_rows(const SlotDots p) {
  constexpr int kAtOnce = 4, kApart = 32 * kRunLength;
  const int64_t slot = int64_t(blockIdx.x) * kWarps + threadIdx.y;
  wait_for_earlier_kernels();
  launch_dependents();
  if (slot >= p.count) return;
  const int64_t place = p.places[slot];
  const int64_t left = (p.top ? slot / p.top : place) * p.left.row_stride,
                right = place * p.right.row_stride;
  float sums[kAtOnce] = {};
  for (int first = threadIdx.x * kRunLength; first < p.cols && place >= 0;
       first += kAtOnce * kApart) {
    Run<T, Bits::narrow> runs[kAtOnce][2];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int col = first + i * kApart;
      if (col < p.cols) runs[i][0].load(p.left, left + col), runs[i][1].load(p.right, right + col);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Floats x = runs[i][0].widened(p.left), y = runs[i][1].widened(p.right);
      for (int j = 0; j < kRunLength; ++j) sums[i] += x.values[j] * y.values[j];
    }
  }
  const float sum = across_lanes<32>((sums[0] + sums[1]) + (sums[2] + sums[3]),
                                     [](float x, float y) { return x + y; });
  if (threadIdx.x == 0) p.dots[slot] = sum;
}

}  // namespace

cudaError_t sort_slots(const SlotSort& job, int device, cudaStream_t stream) {
  constexpr int kMostBytes = 2 * (SlotSort::kMostExperts + 1) * sizeof(int);
  static DeviceFunction count(count_slots, kMostBytes), place(place_slots, kMostBytes);
  const Grid grid{unsigned(job.blocks()), kThreads, int(2 * (job.experts + 1) * sizeof(int))};
  if (job.blocks() > 1) {
    if (auto error = count.launch(grid, &job, device, stream)) return error;
  }
  return place.launch(grid, &job, device, stream);
}

cudaError_t slot_dots(const SlotDots& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[] = {dot_rows<f16>, dot_rows<bf16>};
  const Grid grid{unsigned(ceil_div(job.count, kWarps)), dim3(32, kWarps)};
  return functions[job.left.dtype == DType::bf16].launch(grid, &job, device, stream);
}

}  // namespace cutlass_ops
