// Brings a functor its inputs, and stores what it gives: from and to aligned rows of T.
#pragma once

#include "kernels/sm90/epilogues/functor.cuh"
#include "kernels/sm90/staged_tile.cuh"

namespace cutlass_ops::sm90 {

// A subtile leaves only after some of the next one's math, so that its fence has nothing to wait
// for.
template <class Row>
class FusedStore {
  using T = typename Row::Element;
  using Tile = StagedTile<Row>;
  using Sums = typename Subtile<T>::Sums;
  static constexpr int kRing = Row::kRing, kWidth = Row::kWidth, kStrips = Tile::kStrips;
  static constexpr int kCols = Subtile<T>::kCols, kGroups = kCols / 16, kAcross = kWidth / kCols;
  static constexpr int kPerSubtile = kCols / 2, kPerStrip = kWidth / 2;  // of a lane's values
  using Strip = float[kPerStrip];

 public:
  __device__ explicit FusedStore(const Tile& tile) : tile_(tile) {}

  template <class F>
  __device__ __forceinline__ void run(F functor, const float* sums) {
    static_assert(kWidth % kCols == 0 && kStrips <= 3);
    if constexpr (F::kInput == Input::per_element) {
      replace_inputs(functor, sums);
    } else {
      stage_results(functor, sums);
    }
  }

 private:
  // Results take the places of their inputs in the ring.
  template <class F>
  __device__ __forceinline__ void replace_inputs(const F& functor, const float* sums) {
    constexpr int kParts = F::kParts, kTurns = kRing / kParts;
    static_assert(kTurns >= 3 && !F::kKeepsCombined);
    const auto part_of = [&](uint32_t index, int part) {
      Subtile<T> subtile = tile_.template subtile_at<T>(index, kWidth);
      subtile.staging = tile_.staging(index % kTurns * kParts + part);
      return subtile;
    };
    const auto fetch = [&](int index) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (index < kStrips * kAcross) part_of(index, part).fetch_async(p_.input(part));
      }
      detail::close_copy_group();
    };
    const auto send = [&](int index) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (index >= 0) tile_.send_by_tma(part_of(index, part), p_.maps[part]);
      }
      cute::tma_store_arrive();
    };

    Tile::template wait_for_stores<0>();
#pragma unroll
    for (int index = 0; index < kTurns - 1; ++index) fetch(index);
    for_each_strip(sums, [&](int down, Strip& strip) {
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
        const int index = down * kAcross + across;
        float* const values = strip + across * kPerSubtile;
        Tile::template wait_for_input<kTurns>();
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const Sums first = part_of(index, 0).read_group(group);
          Sums second = kParts > 1 ? part_of(index, 1).read_group(group) : Sums{};
          if (group == 1) send(index - 1);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            float& value = values[8 * group + i];
            if constexpr (kParts > 1) {
              const float2 both = functor.combine(value, first.values[i], second.values[i]);
              value = both.x, second.values[i] = both.y;
            } else {
              value = functor.combine(value, first.values[i]);
            }
          }
          if (kParts > 1) part_of(index, 1).write_group(group, second);
        }
        Tile::template wait_for_stores<0>();
        fetch(index + kTurns - 1);
        write(part_of(index, 0), values);
      }
    });
    send(kStrips * kAcross - 1);
  }

  template <class F>
  __device__ __forceinline__ void stage_results(F& functor, const float* sums) {
    constexpr int kParts = F::kParts, kResults = kAcross / kParts;
    constexpr bool kPerColumn = F::kInput == Input::per_column;
    static_assert(kRing >= 3);
    const bool keeps = F::kKeepsCombined && p_.keeps;
    uint32_t per_column[2 * kGroups];  // a lane's pairs of columns in one subtile
    Subtile<T> staged{};
    const CUtensorMap* staged_map = nullptr;
    const auto send_staged = [&] {
      if (staged_map) tile_.send_by_tma(staged, *staged_map);
      cute::tma_store_arrive();
    };

    if (kPerColumn) fetch_columns(0, per_column);
    Tile::template wait_for_stores<0>();
    for_each_strip(sums, [&](int down, Strip& strip) {
      const auto result_at = [&](int across) {
        Subtile<T> subtile = tile_.template subtile_at<T>(across, kWidth);
        subtile.row += down * Tile::kStripRows;
        subtile.rows = p_.m - subtile.row;
        if (kParts > 1) subtile.col -= tile_.work().n0 / 2;
        return subtile;
      };
      const auto combine = [&](int across) {
#pragma unroll
        for (int i = 0; i < kPerSubtile; ++i) {
          const float2 pair = Subtile<T>::unpack(per_column[i / 4]);
          float& value = strip[across * kPerSubtile + i];
          value = functor.combine(value, i % 2 ? pair.y : pair.x);
        }
        fetch_columns((across + 1) % kAcross, per_column);
      };

      if constexpr (F::kHasRowState) {
#pragma unroll
        for (int across = 0; across < kAcross; ++across) combine(across);
        functor.begin_rows(result_at(0), strip);
      }
#pragma unroll
      for (int across = 0; across < kResults; ++across) {
        const uint32_t index = down * kResults + across;
        float* const values = strip + across * kPerSubtile;
        const auto stage = [&](uint32_t turn, int output, const float* from) {
          send_staged();
          Tile::template wait_for_stores<kRing - 1>();
          staged = result_at(across);
          staged.staging = tile_.staging(turn % kRing);
          staged_map = p_.maps + output;
          write(staged, from);
        };
        if (kPerColumn && !F::kHasRowState) combine(across);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          if (keeps) stage((kParts + 1) * index + part, 1 + part, values + part * kPerStrip / 2);
        }
#pragma unroll
        for (int i = 0; i < kPerSubtile; ++i) {
          if constexpr (F::kHasRowState) {
            values[i] = functor.finish_in_row(values[i], half_of(i));
          } else if constexpr (kParts > 1) {
            values[i] = functor.finish(values[i], values[i + kPerStrip / 2]);
          } else {
            values[i] = functor.finish(values[i]);
          }
        }
        stage(keeps ? (kParts + 1) * index + kParts : index, 0, values);
      }
      if constexpr (F::kHasRowState) functor.end_rows(result_at(0));
    });
    send_staged();
  }

  // Rolled, so that the code stays in the instruction cache.
  template <class Visit>
  __device__ __forceinline__ static void for_each_strip(const float* sums, Visit visit) {
    Strip strip;
    const auto take = [&](int down) {
#pragma unroll
      for (int i = 0; i < kPerStrip; ++i) strip[i] = sums[down * kPerStrip + i];
    };
    take(0);
#pragma unroll 1
    for (int down = 0;; ++down) {
      visit(down, strip);
      if (down == kStrips - 1) break;
      kStrips > 2 && down == 0 ? take(kStrips / 2) : take(kStrips - 1);
    }
  }

  __device__ __forceinline__ static void write(const Subtile<T>& subtile, const float* values) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      subtile.write_packed(group, Subtile<T>::packed(values + 8 * group));
    }
  }

  template <int kPairs>
  __device__ __forceinline__ void fetch_columns(int across, uint32_t (&pairs)[kPairs]) const {
    const Subtile<T> subtile = tile_.template subtile_at<T>(across, kWidth);
    const int count = p_.c.data ? subtile.cols : 0;
    const T* const own = static_cast<const T*>(p_.c.data) + subtile.col + subtile.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = i * 8 < count ? *reinterpret_cast<const uint32_t*>(own + i * 8) : 0;
    }
  }

  const Tile& tile_;
  const typename Tile::Params& p_ = tile_.params();
};

}  // namespace cutlass_ops::sm90
