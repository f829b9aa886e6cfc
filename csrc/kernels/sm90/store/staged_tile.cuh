// A warp's part of a result tile: where its subtiles lie, the ring in which it stages them, and how
// they leave by TMA.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "kernels/common/subtile.cuh"
#include "kernels/sm90/epilogues/functor.cuh"
#include "kernels/sm90/windows.cuh"
#include "kernels/sm90/work_queue.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class StagedTile {
 public:
  using Policy = cute::TMA::CacheHintSm90;
  static constexpr int kTileM = Row::kTileM, kTileN = Row::kTileN, kRing = Row::kRing;
  static constexpr int kWarps = Row::kPingpong ? 4 : 8;
  // A warp has up to kWidth columns of every strip of rows.
  static constexpr int kWidth = Row::kWidth, kWarpsDown = kWarps * kWidth / kTileN;
  static constexpr int kLeastWidth = Row::kLeastN * kWidth / kTileN;
  static constexpr int kStripRows = kWarpsDown * kSubtileRows, kStrips = kTileM / kStripRows;
  // Of a result that is stored by columns. Every width is a multiple of it.
  static constexpr int kBoxCols = 8;
  static constexpr bool kIsFp8 =
      sizeof(typename Row::Element) == 1 && !std::is_integral_v<typename Row::Element>;
  // The largest tiles leave no registers for unrolling, or for addresses hoisted out of loops. FP8
  // also holds a step's products.
  static constexpr bool kTight = kTileM * kTileN / (32 * kWarps) > (kIsFp8 ? 64 : 128);

  static constexpr bool kInWindows = Row::kGrouped == Grouped::in_m;
  static constexpr bool kMayAdd =
      Row::kLayoutA == Layout::col && sizeof(typename Row::Element) == 2;
  using Spec = typename Row::Spec;

  template <class Out>
  static constexpr int kAcrossOf = ceil_div(kWidth, Subtile<Out>::kCols);

  struct Storage {
    alignas(1024) char subtiles[kRing][kWarps][kSubtileBytes];
  };

  // Of the fields that are not stored by TMA.
  static constexpr int kOutputViews =
      Spec::Outputs::staged() < Spec::Outputs::kSize ? Spec::Outputs::kSize : 1;

  struct Params {
    CUtensorMap maps[Spec::Outputs::staged()];  // the first is that of d
    CUtensorMap transposed_map;
    Policy d_policy;
    View d, c;
    float alpha, beta;
    int m, n, tile_n;
    int outer;  // see windows.cuh
    SubtileAccess access;
    Activation activation;
    // With both of the first two, each tile of a symmetric result is stored both ways.
    bool d_by_tma, d_transposed, c_prefetched, c_by_group, fused, only_bias, saves, adds, discards;
    View inputs[std::max(1, Spec::Inputs::kSize)], outputs[kOutputViews];
    float scalars[std::max(1, Spec::kScalars)];
  };

  __device__ StagedTile(const Params& params, Storage& storage, const WorkTile& work, int thread)
      : p_(params),
        storage_(storage),
        work_(work),
        thread_(thread),
        warp_(__shfl_sync(~0u, thread / 32, 0)) {}

  __device__ const Params& params() const { return p_; }
  __device__ const WorkTile& work() const { return work_; }
  __device__ int warp() const { return warp_; }
  // Of a c that is added. It is negative for the rows that are in no group, which get none.
  __device__ int matrix_of_c() const {
    return kInWindows && p_.c_by_group ? work_.matrix : work_.out_matrix;
  }
  __device__ char* staging(int turn) const { return storage_.subtiles[turn][warp_]; }
  __device__ int width() const {
    return kLeastWidth == kWidth ? kWidth : unsigned(p_.tile_n) / (kTileN / kWidth);
  }
  __device__ bool is_at_least(int columns) const {
    return kLeastWidth >= columns || (kWidth >= columns && width() >= columns);
  }

  template <class Out>
  __device__ __forceinline__ Subtile<Out> subtile_at(uint32_t index) const {
    return subtile_at<Out>(index, width());
  }

  template <class Out>
  __device__ __forceinline__ Subtile<Out> subtile_at(uint32_t index, int width) const {
    constexpr int kCols = Subtile<Out>::kCols, kAcross = kAcrossOf<Out>;
    const int left = index % kAcross * kCols;
    const int down = kWidth < kTileN ? warp_ % kWarpsDown : warp_;
    const int side = kWidth < kTileN ? warp_ / kWarpsDown * width : 0;
    const int row = work_.m0 + index / kAcross * kStripRows + down * kSubtileRows;
    const int col = work_.n0 + side + left;
    return {staging(index % kRing),
            work_.out_matrix,
            row,
            col,
            min(int{kSubtileRows}, p_.m - row),
            min(min(kCols, width - left), p_.n - col),
            kTight ? fresh_lane() : thread_ % 32};
  }

  template <int kPending>
  __device__ __forceinline__ static void wait_for_stores() {
    cute::tma_store_wait<kPending>();
    __syncwarp();
  }

  template <class Out>
  __device__ __forceinline__ void send_by_tma(const Subtile<Out>& subtile,
                                              const CUtensorMap& map) const {
    cute::tma_store_fence();
    __syncwarp();
    send_fenced(subtile, map);
  }

  template <class Out>
  __device__ __forceinline__ void send_fenced(const Subtile<Out>& subtile,
                                              const CUtensorMap& map) const {
    if (subtile.lane == 0)
      store_box(map, subtile.staging, subtile.col, subtile.row, subtile.matrix);
  }

  // CuTe's store takes no L2 policy.
  __device__ __forceinline__ void store_box(const CUtensorMap& map, const char* staged, int x,
                                            int y, int matrix) const {
    const uint32_t from = cute::cast_smem_ptr_to_uint(staged);
    if constexpr (kInWindows) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
          " [%0, {%2, %3, %4, %6}], [%1], %5;" ::"l"(&map),
          "r"(from), "r"(x), "r"(y), "r"(matrix), "l"(uint64_t(p_.d_policy)), "r"(p_.outer)
          : "memory");
    } else if (kMayAdd && p_.adds) {
      // L2 adds each element once, so the order is fixed, and no warp waits for the old values.
      asm volatile(
          "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group.L2::cache_hint"
          " [%0, {%2, %3, %4}], [%1], %5;" ::"l"(&map),
          "r"(from), "r"(x), "r"(y), "r"(matrix), "l"(uint64_t(p_.d_policy))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
          " [%0, {%2, %3, %4}], [%1], %5;" ::"l"(&map),
          "r"(from), "r"(x), "r"(y), "r"(matrix), "l"(uint64_t(p_.d_policy))
          : "memory");
    }
  }

 private:
  const Params& p_;
  Storage& storage_;
  const WorkTile& work_;
  const int thread_, warp_;
};

}  // namespace cutlass_ops::sm90
