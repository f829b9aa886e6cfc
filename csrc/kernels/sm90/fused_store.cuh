// Brings a functor its input, and stores what it gives.
#pragma once

#include "kernels/sm90/epilogues/functor.cuh"
#include "kernels/sm90/staged_tile.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class FusedStore {
  using T = typename Row::Element;
  using Tile = StagedTile<Row>;
  using Sums = typename Subtile<T>::Sums;
  static constexpr int kRing = Row::kRing, kWidth = Row::kWidth, kStrips = Tile::kStrips;
  static constexpr int kTileN = Row::kTileN, kStripRows = Tile::kStripRows;

 public:
  __device__ explicit FusedStore(const Tile& tile) : tile_(tile) {}

  // To aligned rows of T, from aligned rows of T, for a functor with much math. A subtile leaves
  // only after some of the next one's math, so that its fence has nothing to wait for.
  template <class F>
  __device__ __forceinline__ void run(const F& functor, const float* sums) const {
    constexpr int kGroups = Subtile<T>::kCols / 16, kAcross = Tile::template kAcrossOf<T>;
    constexpr int kSubtiles = kStrips * kAcross;
    constexpr bool kPerElement = F::kInput == Input::per_element;
    static_assert(kRing >= 3 && kTileN % Subtile<T>::kCols == 0 && kSubtiles <= 2 * kAcross);
    static_assert(!(kPerElement && F::kKeepsCombined), "the ring has no room for both");
    const bool keeps = F::kKeepsCombined && p_.keeps;

    Sums strip[kAcross][kGroups];
    const auto take_strip = [&](int index) {
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) {
        strip[i / 8 / kGroups][i / 8 % kGroups].values[i % 8] = sums[index * kTileN / 2 + i];
      }
    };
    uint32_t per_column[2 * kGroups];  // a lane's pairs of columns in one subtile
    const auto fetch = [&](int index) {
      if constexpr (kPerElement) {
        if (index < kSubtiles) tile_.template subtile_at<T>(index, kWidth).fetch_async(p_.c);
        detail::close_copy_group();
      } else {
        fetch_columns(tile_.template subtile_at<T>(index, kWidth), per_column);
      }
    };
    Subtile<T> staged{};
    const CUtensorMap* staged_map = nullptr;
    const auto send_staged = [&] {
      if (staged_map) Tile::send_by_tma(staged, *staged_map);
      cute::tma_store_arrive();
    };

    if (!kPerElement) fetch(0);
    Tile::template wait_for_stores<0>();
#pragma unroll
    for (int index = 0; kPerElement && index < kRing - 1; ++index) fetch(index);
    take_strip(0);
    // Rolled, so that the code stays in the instruction cache.
#pragma unroll 1
    for (int first = 0;; first += kAcross) {
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
        const uint32_t index = first + across;
        auto& values = strip[across];
        const auto stage_output = [&](uint32_t turn, int output) {
          if constexpr (kPerElement) {
            Tile::template wait_for_stores<0>();
            fetch(index + kRing - 1);
          } else {
            send_staged();
            Tile::template wait_for_stores<kRing - 1>();
          }
          staged = tile_.template subtile_at<T>(across, kWidth);
          staged.row += first / kAcross * kStripRows;
          staged.staging = tile_.staging(turn % kRing);
          staged_map = p_.maps + output;
#pragma unroll
          for (int group = 0; group < kGroups; ++group) staged.write_group(group, values[group]);
        };

        const Subtile<T> input =
            kPerElement ? tile_.template subtile_at<T>(index, kWidth) : Subtile<T>{};
        if (kPerElement) Tile::wait_for_input();
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const Sums inputs =
              kPerElement ? input.read_group(group) : spread(per_column + 2 * group);
          if (kPerElement && group == 1) send_staged();
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            values[group].values[i] = functor.combine(values[group].values[i], inputs.values[i]);
          }
        }
        if (!kPerElement) fetch((across + 1) % kAcross);
        if (keeps) stage_output(2 * index, 1);
#pragma unroll
        for (int i = 0; i < 8 * kGroups; ++i) {
          values[i / 8].values[i % 8] = functor.finish(values[i / 8].values[i % 8]);
        }
        stage_output(keeps ? 2 * index + 1 : index, 0);
      }
      if (first + kAcross == kSubtiles) break;
      take_strip(kSubtiles / kAcross - 1);
    }
    send_staged();
  }

 private:
  template <int kPairs>
  __device__ __forceinline__ void fetch_columns(const Subtile<T>& subtile,
                                                uint32_t (&pairs)[kPairs]) const {
    const int count = p_.c.data ? subtile.cols : 0;
    const T* const own = static_cast<const T*>(p_.c.data) + subtile.col + subtile.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = i * 8 < count ? *reinterpret_cast<const uint32_t*>(own + i * 8) : 0;
    }
  }

  // Two pairs of columns, for each of a lane's two rows.
  __device__ __forceinline__ static Sums spread(const uint32_t* pairs) {
    const float2 left = Subtile<T>::unpack(pairs[0]), right = Subtile<T>::unpack(pairs[1]);
    return {left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y};
  }

  const Tile& tile_;
  const typename Tile::Params& p_ = tile_.params();
};

}  // namespace cutlass_ops::sm90
