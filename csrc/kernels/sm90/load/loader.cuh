// What the loading warp does for a tile: TMA loads of its operands, into the ring of stages.
#pragma once

#include "cutlass_ops/detail/wgmma_math.cuh"
#include "kernels/sm90/load/row_gather.cuh"
#include "kernels/sm90/row_major.cuh"
#include "kernels/sm90/windows.cuh"

namespace cutlass_ops::sm90 {

// Only the files of 8-bit rows include it.
template <class Row>
class OperandScales;

template <class Row>
class Loader {
  using T = typename Row::Element;

 protected:
  static constexpr bool kMajorKOfA = Row::kLayoutA == Layout::row;
  static constexpr bool kMajorKOfB = Row::kLayoutB == Layout::col;
  static constexpr int kDepthBytes = Row::kTileK * sizeof(T), kBytesOfA = Row::kTileM * kDepthBytes;

  // An epilogue with two accumulators takes half of a tile's columns from each of two segments.
  static constexpr int kPartsOfB = Row::Spec::kAccumulators, kPartN = Row::kTileN / kPartsOfB;
  static constexpr int kSegments = Row::kSegments;
  static constexpr bool kEdges = sizeof(T) == 1 && Row::kGrouped != Grouped::no;
  static constexpr int kBoxesOfA = Row::kTileM * sizeof(T) / kCacheLineBytes;
  static constexpr int kBoxesOfB = ceil_div(Row::kTileN, 32);
  static_assert(kSegments == 1 || (kPartsOfB == 1 && Row::kLowRank));

 public:
  static constexpr bool kScaled = sizeof(T) == 1;
  using Copier = std::conditional_t<Row::kGathers, RowGather<Row>,
                                    std::conditional_t<kScaled, OperandScales<Row>, NoCopier>>;
  using Ring = detail::StageRing<kMaxStages>;

  // A low-rank term has the last of a and of b, and so have the edges of 8-bit groups in K.
  struct Params {
    detail::TmaOperand<T, Row::kTileK, kMajorKOfA> a[kSegments + Row::kLowRank + kEdges];
    detail::TmaOperand<T, Row::kTileK, kMajorKOfB>
        b[kSegments * kPartsOfB + Row::kLowRank + kEdges];
    detail::StageSizes stages;
    int tile_n;
    Cluster cluster;
    uint32_t first_row;  // the blocks of a cluster whose place along M is 0, as a mask of ranks
    int window;          // the rows of one of the result's, or 0
    int segments;
    bool along_k, is_divided, borrows_staging;
    unsigned starts[kSegments];  // of the segments: each one's first column, or its first step
    unsigned low_rank_start;     // its first step
    int second_part;             // where that starts in its b, with two accumulators
    Copier copier;
  };

  // TMA fills what the last step of a segment or of a slice reads past K with zeros.
  static cudaError_t make_params(const Launch& launch, Params& params) {
    const auto [cluster, tile] = std::pair(launch.cluster, launch.tile);
    const Segments& segments = launch.segments;
    params.stages = {launch.stages, kBytesOfA + tile.n * kDepthBytes};
    params.borrows_staging = launch.borrows_staging;
    params.tile_n = tile.n;
    params.cluster = cluster;
    params.first_row = 0;
    for (int n = 0; n < cluster.n; ++n) params.first_row |= 1 << n * cluster.m;
    params.copier = Copier(launch);
    params.window = launch.grouped == Grouped::in_m ? window_rows(launch.m) : 0;
    params.segments = segments.count;
    params.along_k = segments.along(Segments::k);
    params.is_divided = segments.count > kPartsOfB || segments.low_rank;
    params.low_rank_start = ~0u;
    std::fill_n(params.starts, kSegments, ~0u);

    constexpr bool kRounds = sizeof(T) == 4 && !Row::kThreeProducts;
    const int row_bytes = detail::box_row_bytes(tile.n / (Row::kTileN / Row::kWidth), sizeof(T));
    // A group's tiles start anywhere. They load the rows that follow it, and store none of those.
    const int64_t rows = params.window ? launch.m : round_up(launch.m, tile.m * cluster.m);
    const int64_t cols = round_up(launch.n, tile.n * cluster.n) / launch.epilogue.accumulators();
    int64_t start = 0;
    for (int i = 0; i < std::max(segments.count, kPartsOfB); ++i) {
      const bool is_further = i > 0 && segments.count > 1, along_n = segments.along(Segments::n);
      const int64_t n = along_n ? segments.extents[i] : launch.n;
      const int64_t k = params.along_k      ? segments.extents[i]
                        : segments.low_rank ? launch.unpadded_k
                                            : launch.k;
      if (i == 0 || params.along_k) {
        const auto a = row_major(is_further ? launch.extras.fused->a[i] : launch.a, Row::kLayoutA,
                                 launch.batch, launch.m, k);
        if (auto error = params.a[i].describe(a, tile.m, kCacheLineBytes, cluster.n, kRounds))
          return error;
        if (auto error = params.a[i].describe_edge(a, rows, kRounds)) return error;
      }
      const auto b = row_major(is_further ? launch.extras.fused->b[i] : launch.b, Row::kLayoutB,
                               launch.batch, k, n);
      // Selection lets only the last segment along N end inside a tile.
      const int64_t covered = !along_n || kPartsOfB > 1 ? cols
                              : i + 1 < segments.count  ? n
                                                        : cols - start;
      if (auto error = params.b[i].describe(b, tile.n / kPartsOfB, row_bytes, cluster.m, kRounds))
        return error;
      if (auto error = params.b[i].describe_edge(b, covered, kRounds)) return error;
      if (i < kSegments) params.starts[i] = start;
      start += along_n ? n : ceil_div(k, Row::kTileK);
    }
    if constexpr (Row::kLowRank) {
      if (const int64_t k = segments.low_rank) {
        params.low_rank_start = launch.k / Row::kTileK - ceil_div(k, Row::kTileK);
        params.second_part = launch.n / kPartsOfB;
        const auto& [left, right] = launch.extras.fused->low_rank;
        const auto a = row_major(left, Row::kLayoutA, 1, launch.m, k);
        const auto b = row_major(right, Row::kLayoutB, 1, k, launch.n);
        if (auto error = params.a[kSegments].describe(a, tile.m, kCacheLineBytes, cluster.n))
          return error;
        return params.b[kSegments * kPartsOfB].describe(b, tile.n / kPartsOfB, row_bytes,
                                                        cluster.m);
      }
    }
    if constexpr (kEdges) {
      if (launch.grouped != Grouped::in_k) return cudaSuccess;
      const int64_t k = edge_columns(launch.batch);
      char* const edges = static_cast<char*>(launch.scratch);
      if (auto error = params.a[1].describe({edges, 1, 1, launch.m, k, 0, k}, tile.m,
                                            kCacheLineBytes, cluster.n))
        return error;
      return params.b[1].describe({edges + launch.m * k, 1, 1, launch.n, k, 0, k}, tile.n,
                                  row_bytes, cluster.m);
    }
    return cudaSuccess;
  }

  __device__ static void prefetch_descriptors(const Params& params) {
    params.a[0].prefetch_descriptors();
#pragma unroll
    for (int part = 0; part < kPartsOfB; ++part) params.b[part].prefetch_descriptors();
  }

  __device__ static int first_row_of_a(const Params& params, const WorkTile& work) {
    const bool in_windows = Row::kGrouped == Grouped::in_m && params.window;
    return in_windows ? work.m0 - params.window + work.out_matrix : work.m0;
  }

  // Calls begin() before the first load, and near_end() once, when at most kLastSteps are left.
  // Small tiles are bound by this loop.
  template <int kLastSteps, class Begin, class NearEnd>
  __device__ __forceinline__ static void load(const Params& params, const WorkTile& work,
                                              int step_stride, Ring& ring, Begin begin,
                                              NearEnd near_end) {
    const Peers peers(params);
    const int stride = __shfl_sync(~0u, work.first_step < 0 ? -step_stride : step_stride, 0);
    const int near = min(work.steps, kLastSteps);
    if constexpr (Row::kLowRank) {
      if (params.is_divided)
        return begin(), load_segments(params, work, peers, stride, near, ring, near_end);
    }
    if constexpr (kEdges) {
      if (work.shared_edges())
        return begin(), load_with_edges(params, work, peers, near, ring, near_end);
    }
    auto a = params.a[0].part(first_row_of_a(params, work), peers.n);
    const bool halves = kPartsOfB > 1 && params.segments > 1;
    auto b = params.b[0].part(work.n0 >> halves, peers.m);
    const auto second_b =
        params.b[kPartsOfB - 1].part(halves ? work.n0 / 2 : work.n0 + kPartN, peers.m);
    if constexpr (Row::kGrouped == Grouped::in_k) {
      a.first_row -= work.leading_zeros();
      b.first_row -= work.leading_zeros();
    }
    const bool loads_a = !Row::kGathers || !params.copier.in_use();
    const uint32_t bytes =
        loads_a * a.arriving_bytes + b.arriving_bytes + (kPartsOfB - 1) * second_b.arriving_bytes;
    with_sharing(params, [&](auto shares_a, auto shares_b) {
      int step = abs(work.first_step);
      const auto load_steps = [&](int count) {
#pragma unroll 1
        for (const int end = step + count * stride; step != end; step += stride) {
          ring.fill(bytes, [&](char* stage, uint64_t* barrier) {
            if (loads_a) {
              params.a[0].template load<kBoxesOfA, shares_a>(a, stage, barrier, step, work.matrix,
                                                             peers.same_a);
            }
#pragma unroll
            for (int part = 0; part < kPartsOfB; ++part) {
              params.b[part].template load<kBoxesOfB, shares_b>(
                  part ? second_b : b, stage + kBytesOfA + part * kPartN * kDepthBytes, barrier,
                  step, work.matrix, peers.same_b);
            }
          });
        }
      };
      begin();
      load_steps(work.steps - near);
      near_end();
      load_steps(near);
    });
  }

 private:
  // A block's place in its cluster, and the blocks with which it shares each operand.
  struct Peers {
    // The shuffle keeps the compiler from reading the rank again in each step.
    __device__ __forceinline__ explicit Peers(const Params& params) {
      const int rank =
          __shfl_sync(~0u, cute::block_rank_in_cluster() & (params.cluster.size() - 1), 0);
      m = rank & (params.cluster.m - 1), n = rank >> params.cluster.m / 2;
      same_a = params.first_row << m;
      same_b = ((1 << params.cluster.m) - 1) << n * params.cluster.m;
    }

    int m, n;
    uint16_t same_a, same_b;
  };

  // Tells visit() as constants whether a is multicast, and whether b is.
  template <class Visit>
  __device__ __forceinline__ static void with_sharing(const Params& params, Visit visit) {
    const auto with_constant = [](bool flag, auto take) {
      flag ? take(std::true_type{}) : take(std::false_type{});
    };
    with_constant(params.a[0].is_shared(), [&](auto shares_a) {
      with_constant(params.b[0].is_shared(), [&](auto shares_b) { visit(shares_a, shares_b); });
    });
  }

  // See core/group_limits.h.
  template <class NearEnd>
  __device__ __forceinline__ static void load_with_edges(const Params& params, const WorkTile& work,
                                                         const Peers& peers, int near, Ring& ring,
                                                         NearEnd near_end) {
#pragma unroll 1
    for (int done = 0; done < work.steps; ++done) {
      if (work.steps - done == near) near_end();
      const int edges = work.shared_edges() & ((done == 0) + 2 * (done == work.steps - 1));
      const int step = edges ? 2 * work.out_matrix + (edges == 2) : work.first_step + done;
      const auto a = params.a[edges > 0].part(work.m0, peers.n);
      const auto b = params.b[edges > 0].part(work.n0, peers.m);
      ring.fill(a.arriving_bytes + b.arriving_bytes, [&](char* stage, uint64_t* barrier) {
        load_step(params, peers, a, b, b, step, stage, barrier);
      });
    }
  }

  // Of any segment. `second_b` is for a second accumulator.
  template <class A, class B>
  __device__ __forceinline__ static void load_step(const Params& params, const Peers& peers,
                                                   const A& a, const B& b, const B& second_b,
                                                   int step, char* stage, uint64_t* barrier) {
    with_sharing(params, [&](auto shares_a, auto shares_b) {
      params.a[0].template load<kBoxesOfA, shares_a>(a, stage, barrier, step, 0, peers.same_a);
#pragma unroll
      for (int part = 0; part < kPartsOfB; ++part) {
        params.b[0].template load<kBoxesOfB, shares_b>(
            part ? second_b : b, stage + kBytesOfA + part * kPartN * kDepthBytes, barrier, step, 0,
            peers.same_b);
      }
    });
  }

  // A tile lies in one segment along N, and its steps go through those along K.
  template <class NearEnd>
  __device__ __forceinline__ static void load_segments(const Params& params, const WorkTile& work,
                                                       const Peers& peers, int stride, int near,
                                                       Ring& ring, NearEnd near_end) {
    int step = abs(work.first_step), left = work.steps;
    const auto current = [&]() -> int {
      if (unsigned(step) >= params.low_rank_start) return kSegments;
      const unsigned place = params.along_k ? step : work.n0;
      int segment = 0;
#pragma unroll
      for (int i = 1; i < kSegments; ++i) segment += place >= params.starts[i];
      return segment;
    };
#pragma unroll 1
    while (left > 0) {
      const int segment = __shfl_sync(~0u, current(), 0);
      const bool is_low_rank = segment == kSegments, along_k = params.along_k || is_low_rank;
      const int start = is_low_rank ? params.low_rank_start : params.starts[segment];
      const int first_col = work.n0 / kPartsOfB - !along_k * start;
      const auto a = params.a[along_k * segment].part(work.m0, peers.n);
      const auto b = params.b[segment * kPartsOfB].part(first_col, peers.m);
      const auto second_b = params.b[is_low_rank ? kPartsOfB : kPartsOfB - 1].part(
          first_col + is_low_rank * params.second_part, peers.m);
      const uint32_t bytes =
          a.arriving_bytes + b.arriving_bytes + (kPartsOfB - 1) * second_b.arriving_bytes;
#pragma unroll 1
      for (; left > 0 && current() == segment; --left, step += stride) {
        if (left == near) near_end();
        ring.fill(bytes, [&](char* stage, uint64_t* barrier) {
          load_step(params, peers, a, b, second_b, step - along_k * start, stage, barrier);
        });
      }
    }
  }
};

}  // namespace cutlass_ops::sm90
