// The loads and the math of a tile. Its width, the count of stages, the cluster's shape and the
// slices of K are run-time values: one instantiation then serves what would take hundreds.
#pragma once

#include "kernels/sm90/load/loader.cuh"
#include "kernels/sm90/math/register_fed.cuh"
#include "kernels/sm90/math/three_products.cuh"

namespace cutlass_ops::sm90 {

// The schedule tag of kernel.cuh.
struct KernelTmaDrawnTiles {};

// Only the files of 8-bit rows include it, so that a change to it rebuilds no others.
template <class Row, class Math>
class ScaledMath;

template <class Row>
class Mainloop : public Loader<Row> {
  using T = typename Row::Element;
  using Base = Loader<Row>;
  using Base::kDepthBytes, Base::kMajorKOfA, Base::kMajorKOfB;
  static constexpr int kGroups = Row::kPingpong ? 1 : 2, kAcross = Row::kTileN / Row::kWidth;
  static constexpr int kLowBytes =
      Row::kThreeProducts * 2 * (Row::kTileM + Row::kTileN) * kDepthBytes;

  template <int kTileN>
  using Math = detail::WgmmaMath<T, Row::kTileM, kTileN, Row::kTileK, kMajorKOfA, kMajorKOfB,
                                 kGroups / kAcross, kAcross, Row::kWidth / 2>;

 public:
  using Base::kScaled;
  static constexpr bool kCanGather = Row::kGathers;
  using Copier = typename Base::Copier;
  using Params = typename Base::Params;
  using Ring = typename Base::Ring;
  static constexpr int kMathThreads = 128 * kGroups;
  using Sums = float[Row::kTileM * Row::kTileN / kMathThreads];

  struct DispatchPolicy {
    using Schedule = KernelTmaDrawnTiles;
  };

  struct alignas(1024) Stages {
    char bytes[kLowBytes + Row::kStageRoom];
  };

  __device__ static Ring ring(const Params& params, typename Ring::Barriers& barriers,
                              Stages& stages) {
    return Ring(barriers, stages.bytes + kLowBytes, params.stages, params.cluster.m,
                params.cluster.n);
  }

  template <int kParts>
  __device__ static void init(const Params& params, typename Ring::Barriers& barriers, int part) {
    const bool copies = params.copier.in_use();
    barriers.template init<kParts>(kGroups, part, params.cluster.m, params.cluster.n,
                                   32 * kCopyingWarps * copies, kScaled && copies);
  }

  // Whether a warp group's one strip lies wholly past the end of a group in M.
  __device__ static bool has_no_rows(const Params& params, const HeldTile& tile, int group) {
    if (Row::kGrouped != Grouped::in_m || Row::kPingpong || Row::kTileM != 128) return false;
    return params.window && tile.field(offsetof(WorkTile, m0)) + 64 * group >= params.window;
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
            ThreeProducts<Own>::run(ring, steps, group, sums, stages.bytes);
          } else if constexpr (sizeof(T) == 4 && !kMajorKOfA) {
            RegisterFed<Own, Row::kTileK>::run(ring, steps, group, sums, on_issued);
          } else if constexpr (Row::kGathers && kFullWidth) {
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
