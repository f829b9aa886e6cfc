// Which cluster computes what. Work is numbered by tickets: whole tiles in a TileOrder, and then
// the shares of stream-K. A ticket's sums do not depend on who takes it.
//
// With a counter, clusters draw their tickets, so one that is not yet resident owns nothing.
// Without, cluster i takes tickets i, i + clusters and so on.
//
// Groups have their tickets one after another. Only the device knows how many those in M have.
// So it is under a bound, which takes the same way through the kernel.
#pragma once

#include <cuda/atomic>

#include "kernels/common/bound.cuh"
#include "kernels/common/groups.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/tile_order.cuh"
#include "kernels/sm90/store/joined_slices.cuh"
#include "kernels/sm90/windows.cuh"
#include "kernels/sm90/work_queue.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class Scheduler {
  static constexpr Grouped kGrouped = Row::kGrouped;
  static constexpr bool kScaled = sizeof(typename Row::Element) == 1;

  static Groups groups_of(const Launch& launch) { return {launch, Row::kTileM * launch.cluster.m}; }

  static int tickets_in_unit(const Launch& launch) {
    const int64_t rows = launch.grouped == Grouped::in_k ? launch.m : 1;
    return ceil_div(rows, Row::kTileM * launch.cluster.m) *
           ceil_div(launch.n, launch.tile.n * launch.cluster.n);
  }

 public:
  using Join = JoinedSlices<Row>;

  // The grid is (clusters * cluster.m, cluster.n, joined slices).
  struct Params {
    Params() = default;
    explicit Params(const Launch& launch)
        : counter(launch.tile_counter),
          cluster(launch.cluster),
          tile_n(launch.tile.n),
          all_steps(ceil_div(launch.k, Row::kTileK)),
          steps(Row::kStreamK ? ceil_div(launch.slice_k, Row::kTileK)
                              : ceil_div(all_steps, launch.slices)),
          grouped(launch.is_grouped() || launch.extras.bound),
          order(launch, Row::kTileM * launch.cluster.m, launch.tile.n * launch.cluster.n),
          slices(launch.stored_slices()),
          whole_tiles(launch.grouped == Grouped::in_m
                          ? groups_of(launch).most_units_in_m() * tickets_in_unit(launch)
                          : order.count() - launch.stream_k.tiles),
          tickets(whole_tiles + launch.stream_k.shares),
          clusters(std::min<uint32_t>(launch.resident_clusters, tickets)),
          alternating(launch.alternates_k ? whole_tiles : 0),
          wave(clusters),
          last_draw(grouped ? ~0u : tickets + clusters - 1),
          groups(groups_of(launch)),
          tickets_per_unit(tickets_in_unit(launch)),
          band(launch.swizzle),
          window(window_rows(launch.is_grouped() * launch.m)),
          bound(launch),
          along_m(launch.raster == Raster::along_m),
          in_k(launch.grouped == Grouped::in_k) {
      has_one_tile = !grouped && !counter && tickets == clusters && order.is_one_band();
      // Where K is the outer dimension of both operands, slices that take turns read memory in
      // order.
      constexpr bool kInterleaved = Row::kLayoutA == Layout::col && Row::kLayoutB == Layout::row;
      slice_stride = kInterleaved ? 1 : steps;
      step_stride = kInterleaved ? launch.slices : 1;
      const auto [tiles, shares] = launch.stream_k;
      if (shares == 0) return;
      share_steps = steps * tiles / shares;
      longer_shares = steps * tiles % shares;
      flags = static_cast<uint32_t*>(launch.scratch);
      sums = static_cast<float4*>(launch.scratch) +
             launch.stream_k.flag_bytes(cluster.size()) / sizeof(float4);
    }

    // `only_tile()` reads just the first 64 bytes. Each further cache line would delay the loads.
    uint32_t* counter;
    Cluster cluster;
    int tile_n;
    uint32_t all_steps, steps;
    int slice_stride, step_stride;
    bool grouped, has_one_tile;
    TileOrder order;
    cutlass::FastDivmod slices;
    uint32_t whole_tiles, tickets, clusters;
    uint32_t alternating;  // the tickets that may run backward
    cutlass::FastDivmod wave;
    uint32_t last_draw;
    uint32_t share_steps = 0, longer_shares = 0;
    uint32_t* flags = nullptr;
    float4* sums = nullptr;
    Groups groups;
    cutlass::FastDivmod tickets_per_unit;
    uint32_t band, window;
    Bound bound;
    bool along_m, in_k;
  };

  __device__ explicit Scheduler(const Params& params) : p_(params) {}

  __device__ bool draws() const { return p_.counter; }
  __device__ bool has_groups() const { return kGrouped != Grouped::no && p_.grouped; }
  // The blocks that one scheduling warp serves.
  __device__ int blocks() const { return draws() ? p_.cluster.size() : 1; }
  __device__ bool runs_here() const { return !draws() || cute::block_rank_in_cluster() == 0; }

  // Need not wait for earlier kernels: none lets the next start before it has made its last draw.
  __device__ void take_first_ticket() { ticket_ = draws() ? draw() : own_ticket(); }

  // The work of the ticket, as WorkQueue::push takes it.
  __device__ WorkTile decode() {
    if (draws()) ticket_ = __shfl_sync(~0u, ticket_, 0);
    if (ticket_ >= p_.tickets) return {};
    WorkTile work{};
    uint32_t index = ticket_, first = 0, end = p_.steps;
    if (Row::kStreamK && ticket_ >= p_.whole_tiles) {
      // A share is shorter than a tile, so it touches two at most. The later one goes first, since
      // another cluster will wait for it.
      work.share = ticket_ - p_.whole_tiles;
      const uint32_t from = first_step_of(work.share), to = first_step_of(work.share + 1);
      const uint32_t tile = (to - 1) / p_.steps - unfinished_, start = tile * p_.steps;
      index = p_.whole_tiles + tile;
      first = max(from, start) - start;
      end = min(to - start, p_.steps);
      unfinished_ = from < start;
      while (first_step_of(work.share - work.partners) > start) ++work.partners;
      if (end < p_.steps) work.partners = -1;
    }
    const TileIndex tile = p_.order[index];
    place(tile, work);
    int slice;
    p_.slices(work.matrix, slice, work.out_matrix = tile.matrix);
    set_steps(slice, first, end, work);
    if (runs_backward()) work.first_step = -(work.first_step + (work.steps - 1) * p_.step_stride);
    return work;
  }

  // Then its loading warp finds that by itself, sooner than the queue could tell it.
  __device__ bool has_one_tile() const { return !Row::kStreamK && p_.has_one_tile; }

  __device__ WorkTile only_tile() const {
    WorkTile work{};
    place(p_.order.in_one_band(own_ticket()), own_block(), work);
    set_steps(0, 0, p_.steps, work);
    return work;
  }

  // Feeds the queue, from the first tile on.
  __device__ void run(const WorkTile& first, WorkQueue& queue) {
    feed(first, queue, [&] { return decode(); });
  }

  __device__ void run_groups(WorkQueue queue) {
    if constexpr (kGrouped != Grouped::no) {
      wait_for_earlier_kernels();
      if (!kScaled && p_.bound.end) {
        // The shuffles tell the compiler that the warp does not diverge on these.
        const uint32_t end = __shfl_sync(~0u, p_.bound.load(), 0);
        const uint32_t slices =
            kGrouped == Grouped::in_m ? __shfl_sync(~0u, p_.bound.slices(end), 0) : 1;
        return feed(decode_within(end, slices), queue, [&] { return decode_within(end, slices); });
      }
      GroupWalk walk(p_.groups, kScaled && p_.in_k ? Grouped::in_k : kGrouped);
      feed(decode(walk), queue, [&] { return decode(walk); });
    }
  }

  // Whether `sums` are now those of the whole tile. Shares are added in a fixed order, and a block
  // waits only for earlier tickets, which resident blocks hold.
  template <int kSums>
  __device__ __forceinline__ bool complete(const WorkTile& work, float (&sums)[kSums]) const {
    if constexpr (!Row::kStreamK) return true;
    constexpr int kThreads = 32 * StreamK::kWarps, kVectors = kSums / 4;
    const int thread = threadIdx.x % kThreads;
    const auto block_of = [&](uint32_t share) {
      return share * p_.cluster.size() + cute::block_rank_in_cluster();
    };
    const auto flag_of = [&](uint32_t share) {
      return cuda::atomic_ref<uint32_t, cuda::thread_scope_device>(
          p_.flags[block_of(share) * StreamK::kWarps + thread / 32]);
    };
    const auto sums_of = [&](uint32_t share) {
      return p_.sums + block_of(share) * kVectors * kThreads + thread;
    };

    if (work.partners < 0) {
      float4* const own = sums_of(work.share);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        __stcg(own + i * kThreads,
               {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
      }
      __syncwarp();
      if (thread % 32 == 0) flag_of(work.share).store(1, cuda::memory_order_release);
      return false;
    }
#pragma unroll 1
    for (int other = work.share - 1; other >= work.share - work.partners; --other) {
      while (flag_of(other).load(cuda::memory_order_acquire) == 0) {
      }
      const float4* const theirs = sums_of(other);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        add_part(sums + 4 * i, __ldcg(theirs + i * kThreads));
      }
    }
    return true;
  }

 private:
  template <class Decode>
  __device__ __forceinline__ void feed(WorkTile work, WorkQueue& queue, Decode decode) {
    for (queue.push(work, blocks()); work.steps > 0; queue.push(work, blocks())) {
      // A tile that is drawn early could have gone to a cluster that is free sooner.
      if (draws()) queue.wait_until_asked();
      if (!unfinished_) ticket_ = draws() ? draw() : ticket_ + p_.clusters;
      work = decode();
    }
    if (blocks() > 1) queue.drain();
  }

  // An empty group in K, and the rows that are in no group, take one step that is all zeros.
  __device__ __forceinline__ WorkTile decode(GroupWalk& walk) {
    if (draws()) ticket_ = __shfl_sync(~0u, ticket_, 0);
    const Group group = walk.find(p_.tickets_per_unit.div(ticket_));
    const uint32_t in_group = ticket_ - group.first_unit * p_.tickets_per_unit.divisor;
    WorkTile work{};
    if (group.units == 0) {
      if (draws() && in_group == p_.clusters - 1) clear_counter();
    } else if constexpr (kGrouped == Grouped::in_k) {
      const int size = group.end - group.begin;
      place(p_.order[ticket_], work);
      work.matrix = size > 0 ? group.begin : 0, work.out_matrix = group.index;
      work.steps = max(1, (size + Row::kTileK - 1) / Row::kTileK);
      work.share = work.steps * Row::kTileK - size;
    } else if (kScaled && p_.in_k) {
      place(p_.order[ticket_], work);
      work.out_matrix = group.index, work.steps = 1, work.matrix = -1;
      if (const uint32_t begin = group.begin, end = group.end; end > begin) {
        work.matrix = 0, work.first_step = begin / kScaleBlock;
        work.steps = (end - 1) / kScaleBlock + 1 - work.first_step;
        work.share = (begin % kScaleBlock > 0) + 2 * (end % kScaleBlock > 0);
      }
    } else {
      place(tile_in_bands(in_group, group.units, p_.tickets_per_unit.divisor, p_.band), work);
      work.m0 += p_.window - (group.end - group.begin);
      work.matrix = group.index, work.out_matrix = group.end;
      work.first_step = runs_backward() ? 1 - p_.all_steps : 0;
      work.steps = p_.all_steps;
      if (group.index == p_.groups.count)
        work.matrix = -1, work.first_step = work.steps, work.steps = 1;
    }
    return work;
  }

  __device__ __forceinline__ WorkTile decode_within(uint32_t end, uint32_t slices) {
    if (draws()) ticket_ = __shfl_sync(~0u, ticket_, 0);
    constexpr bool kInM = kGrouped == Grouped::in_m;
    const uint32_t down = p_.bound.tiles_down(end), across = p_.bound.across;
    const uint32_t tickets = kInM ? down * across * slices : end ? p_.tickets : 0;
    WorkTile work{};
    if (ticket_ >= tickets) {
      if (draws() && ticket_ - tickets == p_.clusters - 1) clear_counter();
      return work;
    }
    if constexpr (kInM) {
      const uint32_t slice = ticket_ / (down * across);
      const TileIndex tile =
          tile_in_bands(ticket_ - slice * down * across, p_.along_m ? across : down,
                        p_.along_m ? down : across, p_.band);
      place(p_.along_m ? TileIndex{tile.n, tile.m} : tile, work);
      work.out_matrix = slice;
      work.first_step = slice * p_.all_steps / slices;
      work.steps = (slice + 1) * p_.all_steps / slices - work.first_step;
    } else {
      place(p_.order[ticket_], work);
      work.steps = (end + Row::kTileK - 1) / Row::kTileK;
    }
    if (runs_backward()) work.first_step = -(work.first_step + work.steps - 1);
    return work;
  }

  // Sides are 1, 2 or 4, so half a side is its logarithm.
  __device__ uint32_t own_ticket() const { return blockIdx.x >> p_.cluster.m / 2; }
  __device__ int own_block() const {
    return cute::block_rank_in_cluster() & (p_.cluster.size() - 1);
  }

  // From `first` to `end` of the slice's.
  __device__ void set_steps(int slice, uint32_t first, uint32_t end, WorkTile& work) const {
    work.first_step = (slice + blockIdx.z) * p_.slice_stride + first * p_.step_stride;
    work.steps = end - first;
    // TMA is slow to fill the steps past K with zeros.
    const int past = work.first_step + (work.steps - 1) * p_.step_stride - (p_.all_steps - 1);
    if (past > 0) work.steps = max(1, work.steps - (p_.step_stride > 1 ? 1 : past));
  }

  __device__ void place(const TileIndex& tile, WorkTile& work) const {
    place(tile, draws() ? threadIdx.x % 32 : own_block(), work);
  }

  __device__ void place(const TileIndex& tile, int block, WorkTile& work) const {
    work.m0 = (tile.m * p_.cluster.m + (block & (p_.cluster.m - 1))) * Row::kTileM;
    work.n0 = (tile.n * p_.cluster.n + (block >> p_.cluster.m / 2)) * p_.tile_n;
  }

  __device__ bool runs_backward() const {
    return ticket_ < p_.alternating && p_.wave.div(ticket_) % 2;
  }

  // After the last draw of all, where the host could not tell which that would be.
  __device__ void clear_counter() const {
    if (threadIdx.x % 32 == 0) atomicExch(p_.counter, 0);
    __threadfence();
    __syncwarp();
  }

  // In lane 0. Each cluster misses exactly once, so the last draw of all wraps the counter to zero.
  __device__ uint32_t draw() const {
    return threadIdx.x % 32 == 0 ? atomicInc(p_.counter, p_.last_draw) : 0;
  }

  __device__ uint32_t first_step_of(uint32_t share) const {
    return share * p_.share_steps + min(share, p_.longer_shares);
  }

  const Params& p_;
  uint32_t ticket_ = 0;
  bool unfinished_ = false;  // whether the ticket is a share with another tile to come
};

}  // namespace cutlass_ops::sm90
