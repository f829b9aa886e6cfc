// The loads and the math of a tile. Its width, the count of stages, the cluster's shape and the
// slices of K are run-time values: one instantiation then serves what would take hundreds.
#pragma once

#include "kernels/sm90/register_fed.cuh"
#include "kernels/sm90/row_gather.cuh"
#include "kernels/sm90/row_major.cuh"
#include "kernels/sm90/three_products.cuh"
#include "kernels/sm90/windows.cuh"
#include "kernels/sm90/work_queue.cuh"

namespace cutlass_ops::sm90 {

// The schedule tag of kernel.cuh.
struct KernelTmaDrawnTiles {};

// Only the files of 8-bit rows include these, so that a change to them rebuilds no others.
template <class Row>
class OperandScales;
template <class Row, class Math>
class ScaledMath;

template <class Row>
class Mainloop {
  using T = typename Row::Element;
  static constexpr bool kMajorKOfA = Row::kLayoutA == Layout::row;
  static constexpr bool kMajorKOfB = Row::kLayoutB == Layout::col;
  static constexpr int kGroups = Row::kPingpong ? 1 : 2, kAcross = Row::kTileN / Row::kWidth;
  static constexpr int kDepthBytes = Row::kTileK * sizeof(T), kBytesOfA = Row::kTileM * kDepthBytes;
  static constexpr int kLowBytes =
      Row::kThreeProducts * 2 * (Row::kTileM + Row::kTileN) * kDepthBytes;

  // A gate's tile has half of its columns from each of two b's.
  static constexpr int kPartsOfB = Epilogue{Row::kFusedOp}.products();
  static constexpr int kPartN = Row::kTileN / kPartsOfB;
  static constexpr int kBoxesOfA = Row::kTileM * sizeof(T) / kCacheLineBytes;
  static constexpr int kBoxesOfB = ceil_div(Row::kTileN, 32);

  template <int kTileN>
  using Math = detail::WgmmaMath<T, Row::kTileM, kTileN, Row::kTileK, kMajorKOfA, kMajorKOfB,
                                 kGroups / kAcross, kAcross, Row::kWidth / 2>;

 public:
  static constexpr bool kCanGather =
      Epilogue{Row::kFusedOp}.is_gate() && Row::kTileM * Row::kTileN <= kLargestGatheringTile;
  static constexpr bool kScaled = sizeof(T) == 1;
  using Copier = std::conditional_t<kCanGather, RowGather<Row>,
                                    std::conditional_t<kScaled, OperandScales<Row>, NoCopier>>;
  using Ring = detail::StageRing<kMaxStages>;
  static constexpr int kMathThreads = 128 * kGroups;
  using Sums = float[Row::kTileM * Row::kTileN / kMathThreads];

  struct DispatchPolicy {
    using Schedule = KernelTmaDrawnTiles;
  };

  struct alignas(1024) Stages {
    char bytes[Row::kStageRoom + kLowBytes];
  };

  struct Params {
    detail::TmaOperand<T, Row::kTileK, kMajorKOfA> a;
    detail::TmaOperand<T, Row::kTileK, kMajorKOfB> b[kPartsOfB];
    detail::StageSizes stages;
    int tile_n;
    Cluster cluster;
    uint32_t first_row;  // the blocks of a cluster whose place along M is 0, as a mask of ranks
    int window;          // the rows of one of the result's, or 0
    bool paired;
    Copier copier;
  };

  // TMA fills what the last slice reads past K with zeros.
  static cudaError_t make_params(const Launch& launch, Params& params) {
    const auto [cluster, tile] = std::pair(launch.cluster, launch.tile);
    params.stages = {launch.stages, kBytesOfA + tile.n * kDepthBytes};
    params.tile_n = tile.n;
    params.cluster = cluster;
    params.first_row = 0;
    for (int n = 0; n < cluster.n; ++n) params.first_row |= 1 << n * cluster.m;

    constexpr bool kRounds = sizeof(T) == 4 && !Row::kThreeProducts;
    const auto a = row_major(launch.a, Row::kLayoutA, launch.batch, launch.m, launch.k);
    const int products = launch.epilogue.products();
    params.paired = products > 1;
    auto b = row_major(launch.b, Row::kLayoutB, launch.batch, launch.k, launch.n / products);
    const int row_bytes = detail::box_row_bytes(tile.n / kAcross, sizeof(T));
    if (auto error = params.a.describe(a, tile.m, kCacheLineBytes, cluster.n, kRounds))
      return error;
    params.copier = Copier(launch);
    params.window = launch.grouped == Grouped::in_m ? window_rows(launch.m) : 0;
    // A group's tiles start anywhere. They load the rows that follow it, and store none of those.
    const int64_t rows = params.window ? launch.m : round_up(launch.m, tile.m * cluster.m);
    if (auto error = params.a.describe_edge(a, rows, kRounds)) return error;
    const int64_t covered = round_up(launch.n, tile.n * cluster.n) / products;
    for (auto& part : params.b) {
      if (auto error = part.describe(b, tile.n / kPartsOfB, row_bytes, cluster.m, kRounds))
        return error;
      if (auto error = part.describe_edge(b, covered, kRounds)) return error;
      if (params.paired) b.data = launch.extras.paired;
    }
    return cudaSuccess;
  }

  __device__ static void prefetch_descriptors(const Params& params) {
    params.a.prefetch_descriptors();
    for (const auto& part : params.b) part.prefetch_descriptors();
  }

  __device__ static Ring ring(const Params& params, typename Ring::Barriers& barriers,
                              Stages& stages) {
    return Ring(barriers, stages.bytes, params.stages, params.cluster.m, params.cluster.n);
  }

  __device__ static void init(const Params& params, typename Ring::Barriers& barriers) {
    barriers.init(kGroups, params.cluster.m, params.cluster.n,
                  32 * kCopyingWarps * params.copier.in_use(), kScaled && params.copier.in_use());
  }

  __device__ static int first_row_of_a(const Params& params, const WorkTile& work) {
    const bool in_windows = kGroupedOf<Row> == Grouped::in_m && params.window;
    return in_windows ? work.m0 - params.window + work.out_matrix : work.m0;
  }

  // Whether a warp group's one strip lies wholly past the end of a group in M.
  __device__ static bool has_no_rows(const Params& params, const HeldTile& tile, int group) {
    if (kGroupedOf<Row> != Grouped::in_m || Row::kPingpong || Row::kTileM != 128) return false;
    return params.window && tile.field(offsetof(WorkTile, m0)) + 64 * group >= params.window;
  }

  // Calls near_end() once, when at most kLastSteps are left. Small tiles are bound by this loop.
  template <int kLastSteps, class NearEnd>
  __device__ __forceinline__ static void load(const Params& params, const WorkTile& work,
                                              int step_stride, Ring& ring, NearEnd near_end) {
    // The shuffle keeps the compiler from reading the rank again in each step.
    const int rank =
        __shfl_sync(~0u, cute::block_rank_in_cluster() & (params.cluster.size() - 1), 0);
    const int m = rank & (params.cluster.m - 1), n = rank >> params.cluster.m / 2;
    const uint16_t same_a = params.first_row << m;
    const uint16_t same_b = ((1 << params.cluster.m) - 1) << n * params.cluster.m;
    auto a = params.a.part(first_row_of_a(params, work), n);
    const bool paired = kPartsOfB > 1 && params.paired;
    auto b = params.b[0].part(work.n0 >> paired, m);
    const auto second_b = params.b[kPartsOfB - 1].part(paired ? work.n0 / 2 : work.n0 + kPartN, m);
    if constexpr (kGroupedOf<Row> == Grouped::in_k) {
      a.first_row -= work.leading_zeros();
      b.first_row -= work.leading_zeros();
    }
    const bool loads_a = !kCanGather || !params.copier.in_use();
    const uint32_t bytes =
        loads_a * a.arriving_bytes + b.arriving_bytes + (kPartsOfB - 1) * second_b.arriving_bytes;
    const int stride = __shfl_sync(~0u, work.first_step < 0 ? -step_stride : step_stride, 0);
    const auto run = [&](auto shares_a, auto shares_b) {
      int step = abs(work.first_step);
      const auto load_steps = [&](int count) {
#pragma unroll 1
        for (const int end = step + count * stride; step != end; step += stride) {
          ring.fill(bytes, [&](char* stage, uint64_t* barrier) {
            if (loads_a) {
              params.a.template load<kBoxesOfA, shares_a>(a, stage, barrier, step, work.matrix,
                                                          same_a);
            }
#pragma unroll
            for (int part = 0; part < kPartsOfB; ++part) {
              params.b[part].template load<kBoxesOfB, shares_b>(
                  part ? second_b : b, stage + kBytesOfA + part * kPartN * kDepthBytes, barrier,
                  step, work.matrix, same_b);
            }
          });
        }
      };
      const int near = min(work.steps, kLastSteps);
      load_steps(work.steps - near);
      near_end();
      load_steps(near);
    };
    const auto with_sharing = [](bool shared, auto visit) {
      shared ? visit(std::true_type{}) : visit(std::false_type{});
    };
    with_sharing(params.a.is_shared(), [&](auto shares_a) {
      with_sharing(params.b[0].is_shared(), [&](auto shares_b) { run(shares_a, shares_b); });
    });
  }

  // As WgmmaMath::run, but only a tile of the full width calls meanwhile().
  template <bool kFullWidth, class Meanwhile, class Issued>
  __device__ __forceinline__ static void multiply(const Params& params, Stages& stages, Ring& ring,
                                                  int steps, int group, Sums& sums,
                                                  Meanwhile meanwhile, Issued on_issued) {
    with_width<kFullWidth ? Row::kTileN : Row::kLeastN, Row::kTileN>(
        params.tile_n, [&](auto tile_n) {
          using Own = Math<tile_n>;
          if constexpr (Row::kThreeProducts) {
            ThreeProducts<Own>::run(ring, steps, group, sums, stages.bytes + Row::kStageRoom);
          } else if constexpr (sizeof(T) == 4 && !kMajorKOfA) {
            RegisterFed<Own, Row::kTileK>::run(ring, steps, group, sums, on_issued);
          } else if constexpr (kCanGather && kFullWidth) {
            FencedRing<Ring> fenced{ring, params.copier.in_use()};
            Own::run(fenced, steps, group, sums, meanwhile, on_issued);
          } else if constexpr (tile_n == Row::kTileN) {
            Own::run(ring, steps, group, sums, meanwhile, on_issued);
          } else {
            Own::run(ring, steps, group, sums, [](int) {}, on_issued);
          }
        });
  }

  // The same for 8-bit operands, whose sums come out scaled.
  template <class Meanwhile, class Issued>
  __device__ __forceinline__ static void multiply_scaled(const Params& params,
                                                         typename Copier::Storage& copied,
                                                         Ring& ring, const HeldTile& tile,
                                                         int group, Sums& sums, Meanwhile meanwhile,
                                                         Issued on_issued) {
    with_width<Row::kLeastN, Row::kTileN>(
        params.tile_n, [&](auto tile_n) __attribute__((always_inline)) {
          ScaledMath<Row, Math<tile_n>>::run(params.copier, copied, ring, tile, group, sums,
                                             meanwhile, on_issued);
        });
  }

 private:
  // wgmma takes its width as a constant, which is found by bisection.
  template <int kLeast, int kMost, class Visit>
  __device__ __forceinline__ static void with_width(int tile_n, Visit visit) {
    if constexpr (kLeast == kMost) {
      visit(std::integral_constant<int, kLeast>{});
    } else {
      constexpr int kMiddle = kLeast + (kMost - kLeast) / Row::kStepN / 2 * Row::kStepN;
      tile_n <= kMiddle ? with_width<kLeast, kMiddle>(tile_n, visit)
                        : with_width<kMiddle + Row::kStepN, kMost>(tile_n, visit);
    }
  }
};

}  // namespace cutlass_ops::sm90
