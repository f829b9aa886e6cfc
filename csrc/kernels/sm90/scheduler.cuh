// A persistent tile scheduler for CUTLASS's warp-specialized kernels that follows a TileOrder.
#pragma once

#include "cutlass/gemm/kernel/tile_scheduler.hpp"
#include "kernels/common/tile_order.cuh"

namespace cutlass_ops::sm90 {

// What GemmUniversal asks of any scheduler that needs no communication between blocks.
struct SchedulerTypes {
  using Stock = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90;
  using WorkTileInfo = Stock::WorkTileInfo;
  using Pipeline = Stock::Pipeline;
  using ThrottlePipeline = Stock::ThrottlePipeline;
  using SharedStorage = Stock::SharedStorage;
  using CLCResponse = Stock::CLCResponse;
  static constexpr bool IsDynamicPersistent = false;
};

// An order that counts clusters of tiles. The grid is (clusters * cluster.m, cluster.n).
struct ClusterOrder : TileOrder {
  ClusterOrder() = default;
  ClusterOrder(const Launch& launch)
      : TileOrder(launch, launch.tile.m * launch.cluster.m, launch.tile.n * launch.cluster.n),
        cluster(launch.cluster),
        clusters(std::min<uint32_t>(launch.resident_clusters, count())) {}

  // Sides are 1, 2 or 4, so half a side is its logarithm.
  __device__ uint32_t own_cluster() const { return blockIdx.x >> cluster.m / 2; }
  __device__ uint32_t own_row() const { return blockIdx.x & (cluster.m - 1); }

  __device__ SchedulerTypes::WorkTileInfo own_tile(uint32_t index) const {
    const TileIndex tile = (*this)[index];
    return {int(tile.m * cluster.m + own_row()), int(tile.n * cluster.n + blockIdx.y), tile.matrix,
            true};
  }

  Cluster cluster;
  uint32_t clusters;
};

class BandScheduler : public SchedulerTypes {
 public:
  using Params = ClusterOrder;
  using Arguments = Params;

  __device__ explicit BandScheduler(const Params& order)
      : order_(order), index_(order.own_cluster()) {}

  __device__ WorkTileInfo get_current_work() const {
    return index_ < order_.count() ? order_.own_tile(index_) : WorkTileInfo::invalid_work_tile();
  }

  template <class ClusterShape>
  __device__ WorkTileInfo initial_work_tile_info(ClusterShape) const {
    return get_current_work();
  }

  __device__ void advance_to_next_work(uint32_t steps = 1) { index_ += steps * order_.clusters; }

  template <class... Unused>
  __device__ auto fetch_next_work(const WorkTileInfo&, Unused&...) {
    advance_to_next_work();
    return cute::make_tuple(get_current_work(), true);
  }

  __device__ bool is_last_tile(const WorkTileInfo&, uint32_t steps = 1) const {
    return index_ + steps * order_.clusters >= order_.count();
  }

  // The rest tells the cooperative kernel that each piece of work is a whole tile.
  template <class ProblemShape, class TileShape>
  __device__ static int get_work_k_tile_count(const WorkTileInfo&, ProblemShape shape,
                                              TileShape tile) {
    return cute::ceil_div(cute::get<2>(shape), cute::get<2>(tile));
  }
  __device__ static int get_work_k_tile_start(const WorkTileInfo&) { return 0; }
  __device__ static bool valid_warpgroup_in_work_tile(const WorkTileInfo&) { return true; }
  __device__ static bool compute_epilogue(const WorkTileInfo&, const Params&) { return true; }
  __device__ static bool requires_separate_reduction(const Params&) { return false; }
  template <class Accumulators>
  __device__ static void fixup(const Params&, const WorkTileInfo&, Accumulators&, int, int) {}

 private:
  const Params& order_;
  uint32_t index_;
};

// Names one of our schedulers where GemmUniversal expects a tag.
template <class Scheduler>
struct SchedulerTag {};

}  // namespace cutlass_ops::sm90

namespace cutlass::gemm::kernel::detail {

template <class Ours, class Arch, class TileShape, class ClusterShape, uint32_t kStages>
struct TileSchedulerSelector<cutlass_ops::sm90::SchedulerTag<Ours>, Arch, TileShape, ClusterShape,
                             kStages> {
  using Scheduler = Ours;
};

}  // namespace cutlass::gemm::kernel::detail
