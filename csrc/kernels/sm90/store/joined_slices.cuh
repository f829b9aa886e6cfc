// Adds up the slices of K within a cluster, which spares a small product its trip through the
// workspace and a second kernel. Each block has one tile, so its stages are free to receive sums.
#pragma once

#include "kernels/sm90/store/remote_store.cuh"

namespace cutlass_ops::sm90 {

// The grid's z is the slice. Block i finishes the part of warp group i.
template <class Row>
class JoinedSlices {
  static constexpr int kGroups = Row::kPingpong ? 1 : 2, kPerStrip = Row::kWidth / 8;
  static constexpr int kVectors = Row::kTileM * Row::kTileN / (kGroups * 128 * 4);

 public:
  struct Barriers {
    cutlass::arch::ClusterBarrier multiplied;
    cutlass::arch::ClusterTransactionBarrier received;

    __device__ void init() {
      multiplied.init(gridDim.z * kGroups * 4);
      received.init(1);
    }
  };

  __device__ static bool in_use() { return Row::kJoins && gridDim.z > 1; }

  // Whether `sums` are now those of all of K. The others' are added in the order of their ranks.
  __device__ __forceinline__ static bool complete(Barriers& barriers, char* stages, int tile_n,
                                                  int group, float* sums) {
    const int slices = gridDim.z, rank = blockIdx.z;
    const int thread = threadIdx.x % 128, owner = group % kGroups;
    const int per_strip = tile_n / (Row::kTileN / kPerStrip);
    const float4* const slots = reinterpret_cast<const float4*>(stages) + thread;
    if (rank == owner && thread == 0) {
      const int vectors = (slices - 1) * (kVectors / kPerStrip) * per_strip * 128;
      barriers.received.arrive_and_expect_tx(vectors * sizeof(float4));
    }
    barriers.multiplied.arrive(thread % 32, thread % 32 < slices);
    barriers.multiplied.wait(0);

    if (rank != owner) {
      const RemoteStore remote(slots + (rank - (rank > owner)) * kVectors * 128, barriers.received,
                               owner);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        // Adding makes a copy. ptxas would serialize wgmma if it stored from the accumulators.
        const auto bits = [&](int e) { return __float_as_int(sums[4 * i + e] + 0.0f); };
        if (i % kPerStrip < per_strip) remote.send(i * 128, {bits(0), bits(1), bits(2), bits(3)});
      }
      return false;
    }
    barriers.received.wait(0);
#pragma unroll 1
    for (int other = 0; other < slices - 1; ++other) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        add_part(sums + 4 * i, slots[(other * kVectors + i) * 128]);
      }
    }
    return true;
  }
};

}  // namespace cutlass_ops::sm90
