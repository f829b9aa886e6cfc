// Stream-K for the cooperative kernel. Whole waves of tiles run as usual. The K steps of the tiles
// left over are dealt out evenly; whoever has the end of a tile adds the others' sums, in order.
#pragma once

#include <cuda/atomic>

#include "kernels/sm90/scheduler.cuh"

namespace cutlass_ops::sm90 {

class StreamKScheduler : public SchedulerTypes {
  static constexpr int kThreads = 32 * StreamK::kWarps;

 public:
  struct Params : ClusterOrder {
    Params() = default;
    Params(const Launch& launch)
        : ClusterOrder(launch),
          steps(ceil_div(launch.slice_k, launch.tile.k)),
          whole_tiles(count() - launch.stream_k.tiles),
          sharers(launch.stream_k.clusters),
          share(sharers ? int64_t(steps) * launch.stream_k.tiles / sharers : 0),
          longer_shares(int64_t(steps) * launch.stream_k.tiles - int64_t(share) * sharers),
          flags(static_cast<uint32_t*>(launch.scratch)),
          sums(reinterpret_cast<float4*>(static_cast<char*>(launch.scratch) +
                                         launch.stream_k.flag_bytes(cluster.size()))) {
      clusters = std::max(clusters, sharers);
    }

    __device__ uint32_t first_step_of(uint32_t sharer) const {
      return sharer * share + min(sharer, longer_shares);
    }

    uint32_t steps, whole_tiles, sharers, share, longer_shares;
    uint32_t* flags;
    float4* sums;
  };
  using Arguments = Params;

  struct WorkTileInfo : SchedulerTypes::WorkTileInfo {
    int first_step, steps;
    bool finishes;
  };

  __device__ explicit StreamKScheduler(const Params& params) : params_(params) {}

  template <class ClusterShape>
  __device__ WorkTileInfo initial_work_tile_info(ClusterShape) const {
    return work_at(turn_);
  }

  template <class... Unused>
  __device__ auto fetch_next_work(const WorkTileInfo&, Unused&...) {
    return cute::make_tuple(work_at(++turn_), true);
  }

  __device__ bool is_last_tile(const WorkTileInfo&) const { return !work_at(turn_ + 1).is_valid(); }

  template <class ProblemShape, class TileShape>
  __device__ static int get_work_k_tile_count(const WorkTileInfo& work, ProblemShape, TileShape) {
    return work.steps;
  }
  __device__ static int get_work_k_tile_start(const WorkTileInfo& work) { return work.first_step; }
  __device__ static bool valid_warpgroup_in_work_tile(const WorkTileInfo&) { return true; }
  __device__ static bool requires_separate_reduction(const Params&) { return false; }
  __device__ static bool compute_epilogue(const WorkTileInfo& work, const Params&) {
    return work.finishes;
  }

  // A block waits only for blocks before it, which the GPU has started first.
  template <class Accumulators>
  __device__ __forceinline__ static void fixup(const Params& params, const WorkTileInfo& work,
                                               Accumulators& sums, int, int) {
    constexpr int kVectors = decltype(cute::size(sums))::value / 4;
    const int thread = threadIdx.x % kThreads;
    const uint32_t self = params.own_cluster();
    const auto block_of = [&](uint32_t cluster) {
      return (cluster * params.cluster.m + params.own_row()) * params.cluster.n + blockIdx.y;
    };
    const auto flag_of = [&](uint32_t cluster) {
      return cuda::atomic_ref<uint32_t, cuda::thread_scope_device>(
          params.flags[block_of(cluster) * StreamK::kWarps + thread / 32]);
    };
    const auto sums_of = [&](uint32_t cluster) {
      return params.sums + block_of(cluster) * kVectors * kThreads + thread;
    };

    if (!work.finishes) {
      float4* const own = sums_of(self);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        __stcg(own + i * kThreads,
               {sums(4 * i), sums(4 * i + 1), sums(4 * i + 2), sums(4 * i + 3)});
      }
      __syncwarp();
      if (thread % 32 == 0) flag_of(self).store(1, cuda::memory_order_release);
      return;
    }
    if (work.first_step == 0) return;
    const uint32_t tile_start = params.first_step_of(self) - work.first_step;
#pragma unroll 1
    for (uint32_t other = self; params.first_step_of(other) > tile_start;) {
      --other;
      while (flag_of(other).load(cuda::memory_order_acquire) == 0) {
      }
      const float4* const theirs = sums_of(other);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float4 part = __ldcg(theirs + i * kThreads);
        sums(4 * i) += part.x;
        sums(4 * i + 1) += part.y;
        sums(4 * i + 2) += part.z;
        sums(4 * i + 3) += part.w;
      }
    }
  }

 private:
  // A share is shorter than a tile, so it touches two at most. The later one goes first, since
  // another cluster will wait for it.
  __device__ WorkTileInfo work_at(uint32_t turn) const {
    const Params& p = params_;
    const uint32_t self = p.own_cluster(), index = turn * p.clusters + self;
    const auto work = [&](uint32_t tile, uint32_t first, uint32_t end) {
      return WorkTileInfo{p.own_tile(tile), int(first), int(end - first), end == p.steps};
    };
    if (index < p.whole_tiles) return work(index, 0, p.steps);

    const uint32_t first = p.first_step_of(self), end = p.first_step_of(self + 1);
    const uint32_t piece = (index - p.whole_tiles) / p.clusters, last_tile = (end - 1) / p.steps;
    if (self >= p.sharers || piece > last_tile - first / p.steps) return {};
    const uint32_t tile = last_tile - piece, start = tile * p.steps;
    return work(p.whole_tiles + tile, max(first, start) - start, min(end - start, p.steps));
  }

  const Params& params_;
  uint32_t turn_ = 0;
};

}  // namespace cutlass_ops::sm90
