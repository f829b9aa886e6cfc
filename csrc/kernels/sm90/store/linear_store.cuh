// Stores alpha * sum + beta * c. The result's type, strides and alignment and the form of c are
// run-time values, so one instantiation serves them all.
#pragma once

#include "cute/algorithm/tuple_algorithms.hpp"
#include "kernels/sm90/named_barriers.cuh"
#include "kernels/sm90/store/staged_tile.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class LinearStore {
  using T = typename Row::Element;
  using Tile = StagedTile<Row>;
  using Sums = Vector<float, 8>;
  // Then c has the result's type and alpha is 1. An int32 result passes as the bits of floats.
  static constexpr bool kScaled = sizeof(T) == 1;
  template <class Out>
  using Narrow = std::conditional_t<kScaled, Out, T>;
  static constexpr int kRing = Row::kRing, kWidth = Row::kWidth, kStrips = Tile::kStrips;
  static constexpr int kBoxCols = Tile::kBoxCols, kUnroll = Tile::kTight ? 1 : 4;

 public:
  // All blocks store at once, which L2 takes a while to absorb. With no other warp group to hide
  // that, the subtiles for which the ring has no room wait in registers, where those suffice.
  struct Leftover {
    static constexpr int kSubtiles = !Row::kPingpong && sizeof(T) <= 2 && kWidth == 256 ? 2 : 0;
    uint4 groups[std::max(1, kSubtiles)][4];
    HeldTile tile;
    bool packed = false;

    __device__ bool waits() const { return kSubtiles > 0 && packed; }
  };

  __device__ explicit LinearStore(const Tile& tile) : tile_(tile) {}

  __device__ __forceinline__ void run(const float* sums, Leftover& leftover) const {
    if constexpr (kScaled) {
      p_.d.dtype == DType::bf16  ? store<bf16>(sums, leftover)
      : p_.d.dtype == DType::f16 ? store<f16>(sums, leftover)
                                 : store<float>(sums, leftover);
    } else {
      holds_wide<T>(p_.d) ? store<float>(sums, leftover) : store<T>(sums, leftover);
    }
  }

  __device__ __forceinline__ void finish(Leftover& leftover) const {
    leftover.packed = false;
    Tile::template wait_for_stores<0>();
#pragma unroll
    for (int index = 0; index < Leftover::kSubtiles; ++index) {
      const auto subtile = tile_.template subtile_at<Narrow<bf16>>(kRing + index);
#pragma unroll
      for (int group = 0; group < 4; ++group)
        subtile.write_packed(group, leftover.groups[index][group]);
      tile_.send_by_tma(subtile, p_.maps[0]);
    }
    cute::tma_store_arrive();
  }

 private:
  enum class Terms { sum, alpha, alpha_and_c };

  template <class Out>
  __device__ __forceinline__ void store(const float* sums, Leftover& leftover) const {
    Tile::template wait_for_stores<0>();
    if (p_.d_transposed) {
      store_transposed<Out>(sums);
      if (kScaled || !p_.d_by_tma) return;
      Tile::template wait_for_stores<0>();
    }
    if (!p_.d_by_tma || p_.c.data || p_.alpha != 1) {
      store_any<Out>(sums);
    } else {
      store_plain<Out>(sums, leftover);
    }
  }

  // Calls visit(strip, left, subtile) for those inside the tile, each with the ring's next memory.
  template <class Out, class Visit>
  __device__ __forceinline__ void for_each_subtile(Visit visit) const {
    constexpr int kAcross = Tile::template kAcrossOf<Out>;
    int turn = 0;
    cute::for_each(cute::make_int_sequence<kStrips * kAcross>{}, [&](auto index) {
      constexpr int kLeft = index % kAcross * Subtile<Out>::kCols;
      if (!tile_.is_at_least(kLeft + 1)) return;
      auto subtile = tile_.template subtile_at<Out>(index);
      subtile.staging = tile_.staging(turn);
      turn = turn + 1 == kRing ? 0 : turn + 1;
      visit(cute::Int<index / kAcross>{}, cute::Int<kLeft>{}, subtile);
      cute::tma_store_arrive();
    });
  }

  // The usual case, in straight code. TMA leaves out what is past the result.
  template <class Out>
  __device__ __forceinline__ void store_plain(const float* sums, Leftover& leftover) const {
    constexpr int kCols = Subtile<Out>::kCols;
    for_each_subtile<Out>([&](auto strip, auto left, const Subtile<Out>& subtile) {
      if constexpr (Leftover::kSubtiles > 0 && sizeof(Out) == 2 && left / kCols >= kRing) {
        if (tile_.is_at_least(kWidth)) {
#pragma unroll
          for (int group = 0; group < 4; ++group) {
            leftover.groups[left / kCols - kRing][group] =
                subtile.packed(sums + left / 2 + 8 * group);
          }
          leftover.packed = true;
          return;
        }
      }
      if (strip > 0 || left / kCols >= kRing) Tile::template wait_for_stores<kRing - 1>();
      stage<strip, left, Terms::sum>(subtile, sums);
      if (tile_.is_at_least(left + kCols)) return tile_.send_by_tma(subtile, p_.maps[0]);
      __syncwarp();
      subtile.store_vectors(p_.d);
    });
  }

  // To aligned columns, as a swapped product needs, from a c that has one value for each row. The
  // four subtiles of a warp group trade places, so that each holds whole cache lines.
  template <class Out>
  __device__ __forceinline__ void store_transposed(const float* sums) const {
    constexpr int kCols = Subtile<Out>::kCols;
    const int down = tile_.warp() % 4 * kSubtileRows;
    const auto meet = [&] {
      cutlass::arch::NamedBarrier::sync(128, kTransposed + tile_.warp() / 4);
    };
    float c[kStrips][2] = {};
    if (p_.c.data) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const auto own = tile_.template subtile_at<Out>(i / 2 * Tile::template kAcrossOf<Out>);
        const int row = min(own.row + own.lane / 4 + i % 2 * 8, p_.m - 1);
        c[i / 2][i % 2] =
            load_wide<Narrow<Out>, 1>(p_.c, offset_of(p_.c, own.matrix, row, 0)).values[0];
      }
    }
    meet();
    for_each_subtile<Out>([&](auto strip, auto left, Subtile<Out> subtile) {
      const float* const first = sums + (strip * kWidth + left) / 2;
#pragma unroll
      for (int group = 0; group < std::min(kCols + 0, kWidth - left) / 16; ++group) {
        Sums values;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float sum = first[group * 8 + i];
          values.values[i] =
              kScaled && !p_.c.data ? sum : plus_c(p_.alpha * sum, p_.beta, c[strip][row_of(i)]);
        }
        subtile.write_transposed(down, group, values);
      }
      cute::tma_store_fence();
      cute::tma_store_wait<kRing - 2>();
      meet();
#pragma unroll
      for (int box = 0; box < kSubtileRows; box += kBoxCols) {
        const int col = down % kCols + box;
        if (subtile.lane == 0 && col < subtile.cols) {
          tile_.store_box(p_.transposed_map, subtile.staging + box * kSubtileRowBytes,
                          subtile.row - down % kCols, subtile.col + col, subtile.matrix);
        }
      }
    });
  }

  // To any result, from any c.
  template <class Out>
  __device__ __forceinline__ void store_any(const float* sums) const {
    constexpr int kSubtiles = kStrips * Tile::template kAcrossOf<Out>;
    const bool has_c = p_.c.data && tile_.matrix_of_c() >= 0;
    // Rolled, so that the address arithmetic is compiled once. Negative turns only fetch c.
#pragma unroll 1
    for (int index = has_c ? 1 - kRing : 0; index < kSubtiles; ++index) {
      if (index >= 0) {
        const auto subtile = tile_.template subtile_at<Out>(index);
        if (has_c) {
          detail::wait_for_copies<kRing - 2>();
          __syncwarp();
        }
        if (!subtile.empty()) {
          stage_at<0, kSubtiles>(index, subtile, sums, has_c);
          send(subtile);
        }
        cute::tma_store_arrive();
        has_c ? cute::tma_store_wait<1>() : cute::tma_store_wait<kRing - 1>();
        __syncwarp();
      }
      if (has_c) {
        if (index + kRing - 1 < kSubtiles)
          fetch_c(tile_.template subtile_at<Out>(index + kRing - 1));
        detail::close_copy_group();
      }
    }
  }

  // Registers take only constant indices, so `index` is found by bisection.
  template <int kFirst, int kEnd, class Out>
  __device__ __forceinline__ void stage_at(int index, const Subtile<Out>& subtile,
                                           const float* sums, bool has_c) const {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      index < kMiddle ? stage_at<kFirst, kMiddle>(index, subtile, sums, has_c)
                      : stage_at<kMiddle, kEnd>(index, subtile, sums, has_c);
    } else {
      constexpr int kStrip = kFirst / Tile::template kAcrossOf<Out>;
      constexpr int kLeft = kFirst % Tile::template kAcrossOf<Out> * Subtile<Out>::kCols;
      has_c     ? stage<kStrip, kLeft, Terms::alpha_and_c>(subtile, sums)
      : kScaled ? stage<kStrip, kLeft, Terms::sum>(subtile, sums)
                : stage<kStrip, kLeft, Terms::alpha>(subtile, sums);
    }
  }

  // c is in the subtile, and the results replace it.
  template <int kStrip, int kLeft, Terms kTerms, class Out>
  __device__ __forceinline__ void stage(const Subtile<Out>& subtile, const float* sums) const {
    constexpr int kGroups = std::min(Subtile<Out>::kCols + 0, kWidth - kLeft) / 16;
    const float* first = sums + (kStrip * kWidth + kLeft) / 2;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Sums values = kTerms == Terms::alpha_and_c ? subtile.read_group(group) : Sums{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sum = first[group * 8 + i],
                    scaled = kTerms == Terms::sum ? sum : p_.alpha * sum;
        values.values[i] =
            kTerms == Terms::alpha_and_c ? plus_c(scaled, p_.beta, values.values[i]) : scaled;
      }
      subtile.write_group(group, values);
    }
  }

  template <class Out>
  __device__ __forceinline__ void fetch_c(Subtile<Out> subtile) const {
    if (subtile.empty()) return;
    subtile.matrix = tile_.matrix_of_c();
    subtile.template fetch<Narrow<Out>, kUnroll>(p_.c, p_.access, p_.n - subtile.col);
  }

  template <class Out>
  __device__ __forceinline__ void send(const Subtile<Out>& subtile) const {
    // TMA writes the whole width of a subtile, which must not reach into the next tile.
    const bool fills_box =
        subtile.cols == Subtile<Out>::kCols || subtile.col + subtile.cols == p_.n;
    if (p_.d_by_tma && fills_box) return tile_.send_by_tma(subtile, p_.maps[0]);
    __syncwarp();
    subtile.template store<kUnroll>(p_.d, p_.access);
  }

  const Tile& tile_;
  const typename Tile::Params& p_ = tile_.params();
};

}  // namespace cutlass_ops::sm90
