// Stores to the shared memory of another block of the cluster. The receiver's barrier counts the
// bytes, so that they need no fence across the cluster.
#pragma once

#include "cute/arch/cluster_sm90.hpp"
#include "cutlass/arch/barrier.h"

namespace cutlass_ops::sm90 {

// Of the sums that another block has sent.
__device__ __forceinline__ void add_part(float* sums, float4 part) {
  sums[0] += part.x;
  sums[1] += part.y;
  sums[2] += part.z;
  sums[3] += part.w;
}

class RemoteStore {
 public:
  // To what `block` has in the place of this block's `start` and `barrier`.
  __device__ RemoteStore(const void* start, const cutlass::arch::ClusterTransactionBarrier& barrier,
                         int block)
      : start_(cute::set_block_rank(cute::cast_smem_ptr_to_uint(start), block)),
        barrier_(cute::set_block_rank(cute::cast_smem_ptr_to_uint(&barrier), block)) {}

  __device__ __forceinline__ void send(int index, int4 vector) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(start_ + index * int(sizeof(int4))),
        "r"(barrier_), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w)
        : "memory");
  }

 private:
  uint32_t start_, barrier_;
};

}  // namespace cutlass_ops::sm90
