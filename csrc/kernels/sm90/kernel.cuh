// The Hopper kernel: a GemmUniversal for our schedule tag. Of the first warp group, one warp loads,
// one schedules, and the others prefetch c or copy what TMA cannot. The other two groups multiply
// and store.
#pragma once

#include "cutlass/arch/reg_reconfig.h"
#include "cutlass/gemm/kernel/gemm_universal_decl.h"
#include "kernels/common/pdl.cuh"
#include "kernels/sm90/mainloop.cuh"
#include "kernels/sm90/named_barriers.cuh"

namespace cutlass_ops::sm90 {

template <class Mainloop, class Store, class Scheduler>
class Kernel {
  // Two groups take turns at whole tiles, or else share each.
  static constexpr bool kPingpong = Mainloop::kMathThreads == 128;
  static constexpr int kLoadingWarp = 0, kPrefetchingWarp = 2;
  static constexpr int kMathWarps = 8;
  static constexpr int kLoadRegisters = Mainloop::kCanGather ? 72 : 40;
  static constexpr int kMathRegisters = 252 - kLoadRegisters / 2;
  // The next tile is drawn with so many steps left to load, which covers the trip to the counter.
  static constexpr int kStepsBeforeNext = 4;
  // By then the first stores of the tile before have left their memory. FP8 cannot wait so long,
  // since its later steps need the registers.
  static constexpr int kStepsBeforeLeftover = Mainloop::kScaled ? 0 : 4;
  using Ring = typename Mainloop::Ring;
  using Join = typename Scheduler::Join;

 public:
  static constexpr int MaxThreadsPerBlock = 384, MinBlocksPerMultiprocessor = 1;

  struct Params {
    typename Mainloop::Params mainloop;
    typename Store::Params store;
    typename Scheduler::Params scheduler;
  };

  struct SharedStorage {
    typename Mainloop::Stages stages;
    typename Store::Storage store;  // the last stages may reach into it
    typename Ring::Barriers barriers;
    WorkQueue::Storage queue;
    typename Join::Barriers join;
    cutlass::arch::ClusterBarrier stored;  // a phase for each tile of a ping-pong kernel
    typename Mainloop::Copier::Storage copied;
  };

  __device__ __forceinline__ void operator()(const Params& params, char* memory) const {
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    const int warp = cutlass::canonical_warp_idx_sync(), group = warp / 4 - 1;
    const auto ring = [&] {
      return Mainloop::ring(params.mainloop, shared.barriers, shared.stages);
    };
    WorkQueue queue(shared.queue, Scheduler(params.scheduler).draws());
    // A short product waits for one warp's chain of instructions. So the warps part at once, and
    // each meets the others as late as it can.
    if (group >= 0) {
      // The lanes of one warp would take turns at barriers.
      set_up([&] {
        static_assert(WorkQueue::kSlots == kMathWarps);
        const int helpers =
            params.mainloop.copier.in_use() ? kCopyingWarps : params.store.c_prefetched;
        Mainloop::template init<kMathWarps>(params.mainloop, shared.barriers, warp - 4);
        shared.queue.init(warp - 4, 1 + kMathWarps + helpers, Scheduler(params.scheduler).blocks());
      });
    }
    // A launch prefetches only the start of a kernel's code, and the compiler puts an `else` first.
    // So here and in the stores, each `else` is what a cold start needs sooner.
    if (unforeseen(group) >= 0) {
      cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
      if (Store::kFuses && unforeseen(params.store.fused != Store::kMostlyFuses) > 0) {
        compute<Store::kFuses && !Store::kMostlyFuses>(params, shared, ring(), queue, group);
      } else {
        compute<Store::kMostlyFuses>(params, shared, ring(), queue, group);
      }
    } else {
      cutlass::arch::warpgroup_reg_dealloc<kLoadRegisters>();
      // A chain of equalities would become a table of jumps, which is slow to fetch.
      if (warp > kLoadingWarp) {
        warp < kPrefetchingWarp ? schedule(params, queue)
                                : help(params, shared, ring(), queue, warp);
      } else {
        load(params, ring(), queue);
      }
    }
  }

 private:
  using Barrier = cutlass::arch::NamedBarrier;

  // Keeps the compiler from merging a branch with another, and from turning it round.
  __device__ __forceinline__ static int unforeseen(int value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  // Runs this warp's part on one lane, and waits for all other parts in the cluster.
  template <class Part>
  __device__ __forceinline__ static void set_up(Part part) {
    if (cute::elect_one_sync()) part();
    __syncwarp();
    cutlass::arch::fence_barrier_init();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  __device__ __forceinline__ static void schedule(const Params& params, WorkQueue& queue) {
    Scheduler scheduler(params.scheduler);
    const bool schedules = scheduler.runs_here(), dense = !scheduler.has_groups();
    if (schedules) scheduler.take_first_ticket();
    __syncwarp();
    cute::cluster_arrive_relaxed();
    const WorkTile first = schedules && dense ? scheduler.decode() : WorkTile{};
    cute::cluster_wait();
    if (schedules) dense ? scheduler.run(first, queue) : scheduler.run_groups(queue.apart());
  }

  __device__ __forceinline__ static void load(const Params& params, Ring ring, WorkQueue& queue) {
    cute::cluster_arrive_relaxed();
    const Scheduler scheduler(params.scheduler);
    WorkTile work;
    if (scheduler.has_one_tile()) {
      work = scheduler.only_tile();
    } else {
      cute::cluster_wait();
      work = queue.pop().unpacked();
    }
    // A count of 0 means that the tile is `only_tile()`. Then the cluster has not been awaited, and
    // the queue's copy of that tile is dropped below.
    const auto begin = [&] {
      if (queue.count() == 0) cute::cluster_wait();
      if (queue.count() <= 1) wait_for_earlier_kernels();
    };
    for (; work.steps > 0; work = queue.pop().unpacked()) {
      Mainloop::template load<kStepsBeforeNext>(params.mainloop, work, params.scheduler.step_stride,
                                                ring, begin, [&] { queue.ask_for_next(); });
      if (queue.count() == 0) queue.pop();
      if (queue.count() == 1 && params.store.c_prefetched) Barrier::arrive(64, kFirstTileLoaded);
    }
    ring.drain();
  }

  __device__ __forceinline__ static void help(const Params& params, SharedStorage& shared,
                                              Ring ring, WorkQueue& queue, int warp) {
    set_up([&] {
      if (warp == kPrefetchingWarp) {
        Mainloop::prefetch_descriptors(params.mainloop);
        Store::prefetch_descriptors(params.store);
      } else {
        shared.queue.wanted.init(1);
        if (kPingpong) shared.stored.init(128);
        shared.join.init();
      }
    });
    if (params.mainloop.copier.in_use()) {
      copy(params, shared, ring, queue, warp - kPrefetchingWarp);
    } else if (warp == kPrefetchingWarp && params.store.c_prefetched) {
      prefetch(params, queue);
    }
  }

  __device__ __forceinline__ static void copy(const Params& params, SharedStorage& shared,
                                              Ring ring, WorkQueue& queue, int warp) {
    wait_for_earlier_kernels();
    for (WorkTile work; (work = queue.pop().unpacked()).steps > 0;) {
      params.mainloop.copier.load(work, Mainloop::first_row_of_a(params.mainloop, work), warp,
                                  shared.copied, ring);
      // A few steps before the tile's end. The warp that would do it sooner is this one.
      if (Mainloop::kScaled && warp == 1 && Store::has_matrix_c(params.store))
        Store::prefetch_c(params.store, work);
    }
    detail::finish_copies();
  }

  // One tile ahead of the stores: any sooner, and c would get in the way of the operands.
  __device__ __forceinline__ static void prefetch(const Params& params, WorkQueue& queue) {
    WorkTile work = queue.pop().unpacked();
    if (work.steps > 0) Barrier::sync(64, kFirstTileLoaded);
    for (; work.steps > 0; work = queue.pop().unpacked()) {
      if (work.partners < 0) continue;
      Store::prefetch_c(params.store, work);
      __syncwarp();
      Barrier::sync(Mainloop::kMathThreads + 32, kStoreBegins);
    }
  }

  // Leaves the tensor cores to the other group. Its warps meet, lest one fall a whole lap behind.
  __device__ __forceinline__ static void pass_over(Ring& ring, int steps, int group,
                                                   bool has_copies) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto stage = ring.take();
      Barrier::sync(128, kOfGroup + group);
      if (has_copies) ring.release_copies(stage);
      ring.release(stage);
    }
  }

  // The next kernel may start only once the queue has ended, which is after the last draw.
  template <bool kFused>
  __device__ __forceinline__ static void compute(const Params& params, SharedStorage& shared,
                                                 Ring ring, WorkQueue& queue, int group) {
    const auto is_own = [&] { return !kPingpong || queue.count() % 2 != group; };
    const auto await_turn = [&] {
      if (kPingpong && queue.count() > 1) Barrier::sync(256, kOfGroup + group);
    };
    const auto pass_turn = [&] {
      if (kPingpong) Barrier::arrive(256, kOfGroup + (group ^ 1));
    };
    const int thread = threadIdx.x % Mainloop::kMathThreads;
    typename Store::Leftover leftover;
    const auto store_leftover = [&] {
      if (!leftover.waits()) return;
      const WorkTile work = leftover.tile.unpacked();
      Store(params.store, shared.store, work, thread).finish(leftover);
    };
    for (HeldTile held = queue.pop(); const int steps = held.steps(); held = queue.pop()) {
      if (!is_own()) {
        ring.skip(steps);
        continue;
      }
      if (Mainloop::has_no_rows(params.mainloop, held, group ^ 1)) {
        store_leftover();
        pass_over(ring, steps, group, Mainloop::kScaled && params.mainloop.copier.in_use());
        continue;
      }
      typename Mainloop::Sums sums;
      // ptxas cannot tell that the first wgmma ignores the last tile's, whose registers are needed.
      if constexpr (kFused) {
#pragma unroll
        for (float& sum : sums) sum = 0;
      }
      await_turn();
      const auto meanwhile = [&](int step) {
        if (step == min(steps - 1, kStepsBeforeLeftover)) store_leftover();
      };
      if constexpr (Mainloop::kScaled) {
        Mainloop::multiply_scaled(params.mainloop, shared.copied, ring, held, group ^ 1, sums,
                                  meanwhile, pass_turn);
        // Or else the compiler would keep its registers through every step.
        leftover = {};
      } else {
        Mainloop::template multiply<kFused>(params.mainloop, shared.stages, ring, steps, group ^ 1,
                                            sums, meanwhile, pass_turn);
      }
      if (queue.ends_next()) launch_dependents();
      if (params.mainloop.borrows_staging)
        Barrier::sync(Mainloop::kMathThreads,
                      cutlass::arch::ReservedNamedBarriers::EpilogueBarrier);
      const WorkTile work = held.unpacked();
      if (!Scheduler(params.scheduler).complete(work, sums)) continue;
      if (!kFused && Join::in_use() &&
          !Join::complete(shared.join, shared.stages.bytes, params.mainloop.tile_n, group, sums)) {
        continue;
      }
      // Both groups of a ping-pong kernel stage their results in the same memory.
      if (kPingpong) shared.stored.wait(queue.count() % 2);
      if (params.store.c_prefetched) Barrier::sync(Mainloop::kMathThreads + 32, kStoreBegins);
      Store(params.store, shared.store, work, thread).template run<kFused>(sums, leftover);
      leftover.tile = held;
      if (kPingpong) {
        cute::tma_store_wait<0>();
        shared.stored.arrive();
      }
    }
    launch_dependents();
    store_leftover();
    cute::tma_store_wait<0>();
    if (is_own()) await_turn();
  }
};

}  // namespace cutlass_ops::sm90

namespace cutlass::gemm::kernel {

template <class Domain, class Mainloop, class Store, class Scheduler>
class GemmUniversal<Domain, Mainloop, Store, Scheduler,
                    std::enable_if_t<std::is_same_v<typename Mainloop::DispatchPolicy::Schedule,
                                                    cutlass_ops::sm90::KernelTmaDrawnTiles>>>
    : public cutlass_ops::sm90::Kernel<Mainloop, Store, Scheduler> {};

}  // namespace cutlass::gemm::kernel
