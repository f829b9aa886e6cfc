// How tiles get from the warp that schedules them to the warps that work on them.
#pragma once

#include "kernels/sm90/store/remote_store.cuh"

namespace cutlass_ops::sm90 {

// One block's piece of work. Only the scheduler makes one. With no steps, it ends the work.
struct alignas(16) WorkTile {
  int m0, n0;
  int first_step, steps;   // of K. From a negative step, K is summed backward
  int matrix, out_matrix;  // of a and b, and of d. For groups, see windows.cuh
  // For stream-K: the sums go to the scratch of `share` if `partners` is negative. Otherwise those
  // of so many shares before it are added.
  int share, partners;

  // For a group in K, which has no shares: the zeros that come before it.
  __device__ int leading_zeros() const { return share; }
  // For one of 8-bit operands: bit 0 if it shares its first block, and bit 1 if its last.
  __device__ int shared_edges() const { return share; }
};

// A warp's copy of a WorkTile in one register, so that it costs little through the main loop.
struct HeldTile {
  int word;  // a lane's

  static constexpr int kWords = sizeof(WorkTile) / sizeof(int);

  // The shuffles also tell the compiler that the fields are uniform.
  __device__ int field(size_t offset) const { return __shfl_sync(~0u, word, offset / sizeof(int)); }
  __device__ int steps() const { return field(offsetof(WorkTile, steps)); }
  __device__ WorkTile unpacked() const {
    return {field(0), field(4), field(8), field(12), field(16), field(20), field(24), field(28)};
  }
};

// A ring in each block. Its writer is a warp of that block or, for drawn tiles, of the cluster's
// first. Every reading warp reads every slot.
class WorkQueue {
 public:
  static constexpr int kSlots = 8;

  struct Storage {
    WorkTile slots[kSlots];
    cutlass::arch::ClusterTransactionBarrier full[kSlots];
    cutlass::arch::ClusterBarrier empty[kSlots];  // only the writer's are in use
    cutlass::arch::ClusterBarrier wanted;

    __device__ void init(int slot, int reading_warps, int blocks) {
      full[slot].init(1);
      empty[slot].init(reading_warps * (32 + blocks - 1));
    }
  };

  __device__ WorkQueue(Storage& storage, bool drawn) : storage_(storage), drawn_(drawn) {}

  // A new one, at an address that the compiler cannot trace. Used as it is in code that may
  // diverge, the address would lose its uniform register in every warp, and the main loop would
  // spill.
  __device__ WorkQueue apart() const {
    uint32_t address = cute::cast_smem_ptr_to_uint(&storage_);
    asm volatile("mov.u32 %0, %0;" : "+r"(address));
    return {*static_cast<Storage*>(__cvta_shared_to_generic(address)), drawn_};
  }

  __device__ HeldTile pop() {
    storage_.full[slot()].wait(phase());
    const HeldTile tile{
        reinterpret_cast<int*>(&storage_.slots[slot()])[threadIdx.x % HeldTile::kWords]};
    // The last slot is never released, so that the writer's block need not wait for it.
    const bool releases = tile.steps() > 0, local = !drawn_ || cute::block_rank_in_cluster() == 0;
    __syncwarp();
    // In the writer's block each lane arrives for itself, which racecheck can follow. Nested
    // branches here would cost the warp its uniform registers, and make the largest tiles spill.
    if (releases && local) storage_.empty[slot()].arrive();
    storage_.empty[slot()].arrive(0, releases && !local && threadIdx.x % 32 == 0);
    ++count_;
    return tile;
  }

  // Of the slots read or written so far.
  __device__ uint32_t count() const { return count_; }

  // Does not wait, so it may miss the end.
  __device__ bool ends_next() const {
    return storage_.full[slot()].test_wait(phase()) && storage_.slots[slot()].steps == 0;
  }

  __device__ void ask_for_next() const {
    if (threadIdx.x % 32 == 0) storage_.wanted.arrive();
  }

  // Lane i has the tile of block i, up to `blocks`. Lane 0 always has this block's.
  __device__ void push(const WorkTile& tile, int blocks) {
    const int lane = threadIdx.x % 32;
    storage_.empty[slot()].wait(phase() ^ 1);
    if (lane == 0) {
      storage_.slots[slot()] = tile;
      storage_.full[slot()].arrive();
    } else if (lane < blocks) {
      storage_.full[slot()].arrive_and_expect_tx(sizeof(WorkTile), lane);
      const RemoteStore remote(&storage_.slots[slot()], storage_.full[slot()], lane);
      remote.send(0, {tile.m0, tile.n0, tile.first_step, tile.steps});
      remote.send(1, {tile.matrix, tile.out_matrix, tile.share, tile.partners});
    }
    __syncwarp();
    ++count_;
  }

  __device__ void wait_until_asked() const { storage_.wanted.wait((count_ - 1) % 2); }

  // A block must outlive the arrivals of the others at its barriers.
  __device__ void drain() {
#pragma unroll 1
    for (int left = kSlots - 1; left > 0; --left, ++count_)
      storage_.empty[slot()].wait(phase() ^ 1);
  }

 private:
  __device__ uint32_t slot() const { return count_ % kSlots; }
  __device__ uint32_t phase() const { return count_ / kSlots % 2; }

  Storage& storage_;
  const bool drawn_;
  uint32_t count_ = 0;
};

}  // namespace cutlass_ops::sm90
