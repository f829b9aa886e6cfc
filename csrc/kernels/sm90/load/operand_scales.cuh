// Brings the scales of 8-bit operands to the warps that multiply, from any strides. Those of blocks
// of K travel with each stage. Others come once for each tile.
#pragma once

#include "cutlass/arch/barrier.h"
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/subtile.cuh"
#include "kernels/sm90/epilogues/functor.cuh"
#include "kernels/sm90/load/copier.cuh"
#include "kernels/sm90/named_barriers.cuh"
#include "kernels/sm90/windows.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class OperandScales {
  static constexpr int kTileM = Row::kTileM, kTileN = Row::kTileN;
  static constexpr bool kGrouped = Row::kGrouped != Grouped::no;
  static_assert(Row::kTileK == kScaleBlock && kTileM == (Row::kPingpong ? 64 : 128));

  struct Side : Scales {
    int extent;

    __device__ bool has_vectors() const {
      return stride == 1 && shift == 0 &&
             (uintptr_t(data) | (k_stride | group_stride) * 4) % kVectorBytes == 0;
    }

    // What lies past the operand takes its last scale.
    __device__ const float* at(int index, int group) const {
      return data + (min(index, extent - 1) >> shift) * stride + group * group_stride;
    }
  };

 public:
  union alignas(16) Storage {
    float stages[std::max(1, Row::kScaleStages)]
                [std::max(2, Row::kScalesInStage)];  // a's, then b's
    float tiles[2][kTileN];                          // b's, for each warp group
  };

  OperandScales() = default;
  explicit OperandScales(const Launch& launch)
      : formats(2 * (launch.a.dtype == DType::e5m2) + (launch.b.dtype == DType::e5m2)),
        fast_sums(launch.extras.fast_sums),
        keeps_integers(launch.out.d.dtype == DType::i32),
        in_blocks_(has_block_scales(launch)),
        tile_n_(launch.tile.n),
        window_(launch.grouped == Grouped::in_m ? window_rows(launch.m) : 0),
        sides_{{launch.extras.a_scales, int(launch.m)}, {launch.extras.b_scales, int(launch.n)}} {}

  __host__ __device__ bool in_use() const { return Row::kScaleStages > 0 && in_blocks_; }

  // Whether a stage has a scale for each column, or only for each block of them.
  __device__ bool by_columns(int width) const {
    const Side& b = sides_[1];
    return kTileN <= kScaleBlock && (!fills_blocks(width) || (b.stride != 0 && b.shift == 0));
  }

  // Whether the scale that a stage has for a block of columns may be a mark. See core/problem.h.
  __device__ bool has_marks() const { return kTileN > kScaleBlock && sides_[1].marked; }

  // For a block that is marked: applies the columns' own scales, straight from memory.
  __device__ __forceinline__ void apply_columns(const HeldTile& tile, int part, int steps_left,
                                                float (&products)[kScaleBlock / 2]) const {
    const Side& b = sides_[1];
    const int step = abs(tile.field(offsetof(WorkTile, first_step)) + tile.steps() - steps_left);
    const int first = tile.field(offsetof(WorkTile, n0)) + part * kScaleBlock + fresh_lane();
    float of_lane[kScaleBlock / 32];
#pragma unroll
    for (int i = 0; i < kScaleBlock / 32; ++i)
      of_lane[i] = __ldcg(b.at(first + 32 * i, 0) + step * b.k_stride);
#pragma unroll
    for (int i = 0; i < kScaleBlock / 4; ++i) {
      const float scale =
          __shfl_sync(~0u, of_lane[i / 8], column_of(i) % 32 + fresh_lane() % 4 * 2);
      products[i / 2 * 4 + i % 2] *= scale, products[i / 2 * 4 + i % 2 + 2] *= scale;
    }
  }

  // The first of a lane's two rows in a tile. The other is 8 further.
  __device__ static int own_row() { return threadIdx.x / 32 % (kTileM / 16) * 16 + lane() / 4; }
  // The first of its two columns in each group of 8.
  __device__ static int own_col() { return lane() % 4 * 2; }

  // One warp takes a's, and the other b's.
  template <class Ring>
  __device__ __forceinline__ void load(const WorkTile& work, int first_row, int warp,
                                       Storage& storage, Ring& ring) const {
    constexpr int kEach = kTileM / 32;
    static_assert(kTileN > kScaleBlock || kTileN <= kTileM);
    const Side& side = sides_[warp];
    const int apart = warp && !by_columns(tile_n_) ? kScaleBlock : 1;
    const int count = !warp ? kTileM : apart == 1 ? tile_n_ : ceil_div(kTileN, kScaleBlock);
    const int64_t stride = work.first_step < 0 ? -side.k_stride : side.k_stride;
    const int first = warp ? work.n0 : first_row;
    const auto source = [&](int place) {
      return side.at(first + place * apart, work.matrix) + abs(work.first_step) * side.k_stride;
    };
    const auto for_each_step = [&](auto copy) {
#pragma unroll 1
      for (int left = work.steps; left > 0; --left) {
        ring.fill_by_copies([&](char*, int stage) { copy(storage.stages[stage] + warp * kTileM); });
      }
    };
    // An empty group, or the rows that are in none, must get zeros whatever the scales hold.
    if (kGrouped && work.matrix < 0) {
      return for_each_step([&](float* own) {
        if (4 * lane() < count)
          detail::copy_vector(own + 4 * lane(), side.data - uintptr_t(side.data) % kVectorBytes / 4,
                              0);
      });
    }
    if (side.has_vectors() && apart == 1 && first % 4 == 0 && first + count <= side.extent) {
      const float* from = source(4 * lane());
      return for_each_step([&](float* own) {
        if (4 * lane() < count) detail::copy_vector(own + 4 * lane(), from);
        from += stride;
      });
    }
    const float* from[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) from[i] = source(lane() + 32 * i);
    for_each_step([&](float* own) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (lane() + 32 * i < count) detail::copy_element(own + lane() + 32 * i, from[i], true);
        from[i] += stride;
      }
    });
  }

  // Scales that hold for all of K. Those of the columns arrive while a warp group multiplies.
  template <int kWidth>
  class OfTile {
   public:
    __device__ OfTile(const OperandScales& scales, Storage& storage, int group)
        : scales_(scales), cols_(storage.tiles[group]), group_(group) {}

    __device__ __forceinline__ void fetch(const HeldTile& tile) {
      const auto& [a, b] = scales_.sides_;
      int row = tile.field(offsetof(WorkTile, m0)) + own_row();
      if (kGrouped && scales_.window_)
        row += tile.field(offsetof(WorkTile, out_matrix)) - scales_.window_;
      const int matrix = kGrouped ? tile.field(offsetof(WorkTile, matrix)) : 0;
      const int first_col = tile.field(offsetof(WorkTile, n0));
      if (!is_given()) return;
      wait_for_earlier_kernels();
#pragma unroll
      for (int i = 0; i < 2; ++i) rows_[i] = matrix < 0 ? 0 : __ldcg(a.at(row + 8 * i, 0));
      meet(group_);
#pragma unroll 1
      for (int place = threadIdx.x % 128; place < kWidth; place += 128) {
        // Of 16 columns, a lane's four lie together.
        const int col = place / 16 * 16 + place % 16 / 4 * 2 + place % 4 / 2 * 8 + place % 2;
        detail::copy_element(cols_ + place, b.at(first_col + col, max(matrix, 0)), matrix >= 0);
      }
      detail::close_copy_group();
    }

    __device__ __forceinline__ void apply(float* sums) const {
      if (!is_given()) return;
      detail::wait_for_copies<0>();
      meet(group_);
      if (scales_.sides_[1].stride == 0) {
        const float factors[] = {rows_[0] * cols_[0], rows_[1] * cols_[0]};
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) sums[i] *= factors[row_of(i)];
        return;
      }
#pragma unroll
      for (int first = 0; first < kWidth / 2; first += 8) {
        const auto cols =
            *reinterpret_cast<const Vector<float, 4>*>(cols_ + 2 * (first + own_col()));
#pragma unroll
        for (int i = 0; i < 8; ++i)
          sums[first + i] *= rows_[row_of(i)] * cols.values[i / 4 * 2 + i % 2];
      }
    }

   private:
    __device__ bool is_given() const { return Row::kScaleStages > 0 || scales_.sides_[0].data; }

    const OperandScales& scales_;
    float* const cols_;
    const int group_;
    float rows_[2];
  };

  int formats;  // 2 if a is e5m2, and 1 more if b is
  bool fast_sums, keeps_integers;

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static void meet(int group) {
    cutlass::arch::NamedBarrier::sync(128, kScalesCopied + group);
  }

  bool in_blocks_;
  int tile_n_, window_;
  Side sides_[2];
};

}  // namespace cutlass_ops::sm90
