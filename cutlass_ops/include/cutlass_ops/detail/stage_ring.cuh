// The stages between one loading warp and the warp groups that multiply. It is CUTLASS's TMA
// pipeline, on its barriers, but the count and the size of the stages are run-time values.
#pragma once

#include "cute/arch/cluster_sm90.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/fast_math.h"

namespace cutlass_ops::detail {

struct StageSizes {
  cutlass::FastDivmod count;
  int bytes;
};

template <int kMostStages>
class StageRing {
 public:
  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier full[kMostStages];
    cutlass::arch::ClusterBarrier empty[kMostStages];

    // Each `part` by one thread, before the cluster of m x n blocks synchronizes. A stage is free
    // once the blocks that are in line with this one, and so receive its loads, have all read it.
    template <int kParts = 1>
    __device__ void init(int warp_groups, int part = 0, int m = 1, int n = 1,
                         int copying_threads = 0, bool copies_are_read = false) {
      static_assert(kMostStages % kParts == 0);
#pragma unroll
      for (int first = 0; first < kMostStages; first += kParts) {
        full[first + part].init(1 + copying_threads);
        empty[first + part].init(warp_groups * (m * n > 1 ? m + n - 1 : 128) +
                                 warp_groups * 128 * copies_are_read);
      }
    }
  };

  // `m` is a power of two, and the cluster has 8 blocks at most.
  __device__ StageRing(Barriers& barriers, char* memory, const StageSizes& sizes, int m = 1,
                       int n = 1)
      : barriers_(barriers), memory_(memory), sizes_(sizes) {
    const int other = threadIdx.x % 128 / 16, apart = other ^ cute::block_rank_in_cluster();
    const bool in_line = other < m * n && (apart < m || (apart & (m - 1)) == 0);
    peer_ = m * n == 1                         ? cute::block_rank_in_cluster()
            : in_line && threadIdx.x % 16 == 0 ? other
                                               : -1;
  }

  // Has one lane call load(stage, barrier) once the next stage is free. The whole warp runs the
  // loop around it, which keeps its values in uniform registers.
  template <class Load>
  __device__ __forceinline__ void fill(uint32_t arriving_bytes, Load load) {
    barriers_.empty[index_].wait(phase_ ^ 1);
    __syncwarp();
    if (cute::elect_one_sync()) {
      auto& full = barriers_.full[index_];
      full.arrive_and_expect_tx(arriving_bytes);
      load(stage(), reinterpret_cast<uint64_t*>(&full));
    }
    advance();
  }

  // Has each lane call copy(stage, index), whose asynchronous copies then count toward that stage.
  template <class Copy>
  __device__ __forceinline__ void fill_by_copies(Copy copy) {
    barriers_.empty[index_].wait(phase_ ^ 1);
    copy(stage(), index_);
    cutlass::arch::cpasync_barrier_arrive_noinc(
        reinterpret_cast<uint64_t*>(&barriers_.full[index_]));
    advance();
  }

  // For the loader: the other blocks of its cluster still arrive at its barriers.
  __device__ void drain() {
#pragma unroll 1
    for (int left = sizes_.count; left > 0; --left, advance()) {
      barriers_.empty[index_].wait(phase_ ^ 1);
    }
  }

  struct Taken {
    char* data;
    int index;
  };

  // Waits for the next stage to be full.
  __device__ __forceinline__ Taken take() {
    barriers_.full[index_].wait(phase_);
    const Taken taken{stage(), index_};
    advance();
    return taken;
  }

  __device__ __forceinline__ void release(const Taken& taken) {
    barriers_.empty[taken.index].arrive(peer_, peer_ >= 0);
  }

  // By each thread that has read what was copied: in a cluster, one speaks only for a wgmma.
  __device__ __forceinline__ void release_copies(const Taken& taken) {
    barriers_.empty[taken.index].arrive();
  }

  // Past the stages of another warp group.
  __device__ void skip(int steps) {
    int laps;
    sizes_.count(laps, index_, index_ + steps);
    phase_ ^= laps % 2;
  }

 private:
  __device__ char* stage() const { return memory_ + index_ * sizes_.bytes; }

  __device__ __forceinline__ void advance() {
    const bool wraps = ++index_ == sizes_.count.divisor;
    index_ = wraps ? 0 : index_;
    phase_ ^= wraps;
  }

  Barriers& barriers_;
  char* const memory_;
  const StageSizes sizes_;
  int peer_;  // the block that this thread tells of a free stage, if any
  int index_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace cutlass_ops::detail
