// Loads the rows of `a` that a list names. TMA would need a box for each, so two warps copy them.
#pragma once

#include "cutlass/arch/barrier.h"
#include "kernels/sm90/load/copier.cuh"

namespace cutlass_ops::sm90 {

// The ring as the warps that multiply see it. cp.async writes in the generic proxy and wgmma reads
// in the async one, so the PTX manual asks for a proxy fence between them. The copying warps never
// wait for their copies, so it stands behind the stage's barrier.
template <class Ring>
struct FencedRing {
  using Taken = typename Ring::Taken;
  Ring& ring;
  bool gathers;

  __device__ __forceinline__ Taken take() {
    const Taken taken = ring.take();
    if (gathers) cutlass::arch::fence_view_async_shared();
    return taken;
  }

  __device__ __forceinline__ void release(const Taken& taken) { ring.release(taken); }
};

template <class Row>
class RowGather : public NoCopier {
  static constexpr int kRows = Row::kTileM / kCopyingWarps, kVectors = 8, kAtOnce = 32 / kVectors;

 public:
  RowGather() = default;
  explicit RowGather(const Launch& launch)
      : data_(static_cast<const char*>(launch.a.data)),
        rows_(launch.extras.rows_of_a),
        pitch_(launch.a.row_stride * size_of(launch.a.dtype)),
        vectors_(launch.k * size_of(launch.a.dtype) / kVectorBytes) {}

  __host__ __device__ bool in_use() const { return rows_; }

  // Of a tile that starts at row `first` of the list, in a group that ends at `work.out_matrix`.
  template <class Ring>
  __device__ __forceinline__ void load(const WorkTile& work, int first, int warp, Storage&,
                                       Ring& ring) const {
    static_assert(Row::kTileK * sizeof(typename Row::Element) == kVectors * kVectorBytes);
    const int lane = threadIdx.x % 32, down = lane / kVectors, across = lane % kVectors;
    first += warp * kRows;
    const int inside = work.out_matrix - first;
    const int stride = work.first_step < 0 ? -kVectors : kVectors;
    int vector = abs(work.first_step) * kVectors + across - stride;
    // A copy holds its registers for long, so each has an address of its own. As in a load by TMA,
    // what the rows past the group's end hold is never stored.
    const char* from[kRows / kAtOnce];
#pragma unroll
    for (int i = 0; i < kRows / kAtOnce; ++i) {
      const int row = i * kAtOnce + down;
      const uint32_t named = row < inside ? __ldcg(rows_ + first + row) : 0;
      from[i] = data_ + uint64_t(named) * pitch_ + int64_t(vector) * kVectorBytes;
    }
#pragma unroll 1
    for (int left = work.steps; left > 0; --left) {
      vector += stride;
#pragma unroll
      for (const char*& own : from)
        asm volatile("add.s64 %0, %0, %1;" : "+l"(own) : "l"(int64_t(stride) * kVectorBytes));
      ring.fill_by_copies([&](char* stage, int) {
        char* const own = stage + (warp * kRows + down) * kCacheLineBytes;
#pragma unroll
        for (int row = 0; row < kRows; row += kAtOnce) {
          const int swizzled = across ^ (row % 8 + down);
          detail::copy_vector(own + row * kCacheLineBytes + swizzled * kVectorBytes,
                              from[row / kAtOnce], vector < vectors_ ? kVectorBytes : 0);
        }
      });
    }
  }

 private:
  const char* data_;
  const int32_t* rows_;
  uint32_t pitch_;
  int vectors_;
};

}  // namespace cutlass_ops::sm90
