// The driver of every epilogue: it brings a functor its inputs, and stores what it gives.
//
// A warp goes through its part of a tile in subtiles of 16 x 64. Those of its inputs and outputs
// pass through a ring of slots in shared memory, here for two of each:
//
//     cp.async --> | in  in | in  in | in  in |  --> registers -->  | out | out | --> TMA
//                    subtile i, i + 1, i + 2          functor        subtile i - 1
//
// An input's slot is fetched again once its subtile is done. A subtile's outputs leave only
// after some of the next one's math, so that their fence has nothing to wait for.
#pragma once

#include "kernels/common/lanes.cuh"
#include "kernels/sm90/store/staged_tile.cuh"

namespace cutlass_ops::sm90 {

template <class Row, class F>
class FusedStore {
  using T = typename Row::Element;
  using Tile = StagedTile<Row>;
  using Inputs = typename F::Inputs;
  using Outputs = typename F::Outputs;
  using In = typename F::In;
  using Out = typename F::Out;
  static constexpr int kWidth = Row::kWidth, kStrips = Tile::kStrips, kCols = Subtile<T>::kCols;
  static constexpr int kGroups = kCols / 16;                                // of a subtile
  static constexpr int kAcross = kWidth / kCols / F::kAccumulators;         // subtiles of a strip
  static constexpr int kPerSubtile = kCols / 2, kPerStrip = kWidth / 2;     // of a lane's values
  static constexpr int kIns = Inputs::staged(), kOuts = Outputs::staged();  // slots of a subtile
  static constexpr int kAhead = kIns > 0 ? (Row::kRing - kOuts) / std::max(kIns, 1) : 0;
  static constexpr int kOutSlots = Row::kRing - kAhead * kIns;
  static constexpr int kOfElements = Outputs::kSize - Outputs::count(Field::tile);
  static constexpr bool kSeesRows = kOfElements < Outputs::kSize;
  using Strip = float[kPerStrip];
  using ColumnPairs = uint32_t[2 * kGroups];  // a lane's, in one subtile

  static_assert(check_functor<F>());
  static_assert(
      Row::kPingpong && sizeof(T) == 2 && kCols == kSummedColumns && kStrips <= 3 &&
          kWidth % (kCols * F::kAccumulators) == 0,
      "an epilogue needs a 16-bit ping-pong row, with whole subtiles of each accumulator");
  static_assert((kIns == 0 || kAhead >= 2) && kOutSlots >= kOuts, "the ring is too short");

 public:
  __device__ explicit FusedStore(const Tile& tile) : tile_(tile) {}

  __device__ __forceinline__ void run(const float* accumulators) {
    if (F::kHasBias) fetch_columns(p_.c, 0, bias_);
    fetch_column_inputs(0);
    Tile::template wait_for_stores<0>();
#pragma unroll
    for (int index = 0; index < kAhead; ++index) fetch(index);
    for_each_strip(accumulators, [&](int down, Strip& strip) { run_strip(down * kAcross, strip); });
    send(kStrips * kAcross - 1);
  }

 private:
  // A lane has a functor and its inputs for each of its two rows.
  __device__ __forceinline__ void run_strip(uint32_t first, Strip& strip) {
    F functors[2];
    In in[2] = {row_inputs(subtile_at(first), 0), row_inputs(subtile_at(first), 1)};
    if constexpr (kSeesRows) {
#pragma unroll
      for (int across = 0; across < F::kHasBias * kAcross; ++across) add_bias(across, strip);
#pragma unroll
      for (int row = 0; row < 2; ++row)
        begin_row(functors[row], in[row], subtile_at(first), row, strip);
    }
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      if (F::kHasBias && !kSeesRows) add_bias(across, strip);
      run_subtile(first + across, across, strip + across * kPerSubtile, functors, in);
    }
    if constexpr (kSeesRows) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        typename F::TileOut found = functors[row].end_row();
        for_each_index<Outputs::kSize - kOfElements>([&](auto place) {
          store_partial(p_.outputs[kOfElements + place], tile_.work().n0 / Row::kTileN,
                        subtile_at(first), row, found[place]);
        });
      }
    }
  }

  __device__ __forceinline__ void run_subtile(uint32_t index, int across, const float* values,
                                              F (&functors)[2], In (&in)[2]) {
    uint4 packed[kOfElements][kGroups];
    float row_sums[kOfElements][2] = {};
    const Subtile<T> subtile = subtile_at(index);
    if constexpr (kIns > 0) {
      detail::wait_for_copies<kAhead - 1>();
      __syncwarp();
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      typename Subtile<T>::Sums staged[Inputs::kSize + 1];
      for_each_field<Inputs, Field::element>(
          [&](auto place) { staged[place] = input_at(index, place).read_group(group); });
      if (group == 1 && index > 0) send(index - 1);
      float results[kOfElements][8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        In& own = in[row_of(i)];
        for_each_field<Inputs, Field::element>(
            [&](auto place) { own[place] = staged[place].values[i]; });
        for_each_field<Inputs, Field::column>(
            [&](auto place) { own[place] = column_value(columns_[place], 8 * group + i); });
        Out out = apply(functors[row_of(i)], values + 8 * group + i, own);
        for_each_index<kOfElements>([&](auto place) { results[place][i] = out[place]; });
        for_each_field<Outputs, Field::row_sum>([&](auto place) {
          // Past N, the accumulators hold anything.
          if (16 * group + i / 4 * 8 < subtile.cols) row_sums[place][row_of(i)] += out[place];
        });
      }
      for_each_field<Outputs, Field::element, Field::saved>(
          [&](auto place) { packed[place][group] = Subtile<T>::packed(results[place]); });
    }
    for_each_field<Outputs, Field::element, Field::saved>([&](auto place) {
      if (!is_stored(place)) return;
      Tile::template wait_for_stores<kOutSlots - 1 - Outputs::staged(place)>();
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        output_at(index, place).write_packed(group, packed[place][group]);
    });
    // Only now, since the hardware counts both kinds of copy together: a wait for a store would
    // also wait for this.
    if constexpr (kIns > 0) fetch(index + kAhead);
    // Any earlier, and these would compete for registers with the packed outputs.
    fetch_column_inputs((across + 1) % kAcross);
    for_each_field<Outputs, Field::row_sum>([&](auto place) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float sum =
            across_lanes<4>(row_sums[place][row], [](float x, float y) { return x + y; });
        store_partial(p_.outputs[place], subtile.col / kCols, subtile, row, sum);
      }
    });
  }

  __device__ __forceinline__ static Out apply(F& functor, const float* value, const In& in) {
    if constexpr (F::kAccumulators == 1) {
      return functor(*value, in);
    } else {
      return functor(*value, value[kPerStrip / 2], in);
    }
  }

  __device__ __forceinline__ void begin_row(F& functor, const In& in, const Subtile<T>& first,
                                            int row, Strip& strip) const {
    float values[kPerStrip / 2];
    const auto in_strip = [&](int i) -> float& { return strip[i / 2 * 4 + 2 * row + i % 2]; };
#pragma unroll
    for (int i = 0; i < kPerStrip / 2; ++i) values[i] = in_strip(i);
    functor.template begin_row<T>(values, first.col + first.lane % 4 * 2, p_.n, in);
#pragma unroll
    for (int i = 0; i < kPerStrip / 2; ++i) in_strip(i) = values[i];
  }

  // Rolled, so that the code stays in the instruction cache.
  template <class Visit>
  __device__ __forceinline__ static void for_each_strip(const float* accumulators, Visit visit) {
    Strip strip;
    const auto take = [&](int down) {
#pragma unroll
      for (int i = 0; i < kPerStrip; ++i) strip[i] = accumulators[down * kPerStrip + i];
    };
    take(0);
#pragma unroll 1
    for (int down = 0;; ++down) {
      visit(down, strip);
      if (down == kStrips - 1) break;
      kStrips > 2 && down == 0 ? take(kStrips / 2) : take(kStrips - 1);
    }
  }

  // In the result, which is as wide as one accumulator.
  __device__ __forceinline__ Subtile<T> subtile_at(uint32_t index) const {
    Subtile<T> subtile =
        tile_.template subtile_at<T>(index / kAcross * (kWidth / kCols) + index % kAcross, kWidth);
    if constexpr (F::kAccumulators > 1) {
      subtile.col -= tile_.work().n0 / 2;
      subtile.cols = min(int{kCols}, p_.n / 2 - subtile.col);
    }
    return subtile;
  }

  __device__ __forceinline__ Subtile<T> input_at(uint32_t index, int place) const {
    Subtile<T> subtile = subtile_at(index);
    subtile.staging =
        tile_.staging(kOutSlots + index % (kAhead + !kAhead) * kIns + Inputs::staged(place));
    return subtile;
  }

  __device__ __forceinline__ Subtile<T> output_at(uint32_t index, int place) const {
    Subtile<T> subtile = subtile_at(index);
    subtile.staging = tile_.staging((index * kOuts + Outputs::staged(place)) % kOutSlots);
    return subtile;
  }

  __device__ bool is_stored(int place) const {
    return (p_.saves || !Outputs::is(place, Field::saved)) && !(kSeesRows && p_.discards);
  }

  __device__ __forceinline__ void fetch(uint32_t index) const {
    for_each_field<Inputs, Field::element>([&](auto place) {
      if (index < kStrips * kAcross) input_at(index, place).fetch_async(p_.inputs[place]);
    });
    detail::close_copy_group();
  }

  // Each output is a group of stores, even an empty one, so that waiting can count them.
  __device__ __forceinline__ void send(uint32_t index) const {
    cute::tma_store_fence();
    __syncwarp();
    for_each_field<Outputs, Field::element, Field::saved>([&](auto place) {
      if (is_stored(place))
        tile_.send_fenced(output_at(index, place), p_.maps[Outputs::staged(place)]);
      cute::tma_store_arrive();
    });
  }

  __device__ __forceinline__ In row_inputs(const Subtile<T>& subtile, int row) const {
    const int down = subtile.lane / 4 + 8 * row;
    const auto read = [&](const View& view, auto zero) {
      return down < subtile.rows ? static_cast<const decltype(zero)*>(view.data)[subtile.row + down]
                                 : zero;
    };
    In in{};
    for_each_field<Inputs, Field::row>(
        [&](auto place) { in[place] = read(p_.inputs[place], 0.f); });
    for_each_field<Inputs, Field::index>(
        [&](auto place) { in[place] = read(p_.inputs[place], int64_t{}); });
    for_each_index<F::kScalars>(
        [&](auto place) { in[Index<Inputs::kSize + place>{}] = p_.scalars[place]; });
    return in;
  }

  __device__ __forceinline__ static void store_partial(const View& view, int part,
                                                       const Subtile<T>& subtile, int row,
                                                       float value) {
    const int down = subtile.lane / 4 + 8 * row;
    if (subtile.lane % 4 == 0 && down < subtile.rows && subtile.cols > 0) {
      static_cast<float*>(view.data)[part * view.row_stride + subtile.row + down] = value;
    }
  }

  // Values for each column wait in registers. Each is fetched before its subtile begins.
  __device__ __forceinline__ void fetch_columns(const View& view, int across,
                                                ColumnPairs& pairs) const {
    const Subtile<T> subtile = subtile_at(across);
    const int count = view.data ? subtile.cols : 0;
    const T* const first = static_cast<const T*>(view.data) + subtile.col + subtile.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      pairs[i] = i * 8 < count ? *reinterpret_cast<const uint32_t*>(first + i * 8) : 0;
    }
  }

  __device__ __forceinline__ void fetch_column_inputs(int across) {
    for_each_field<Inputs, Field::column>(
        [&](auto place) { fetch_columns(p_.inputs[place], across, columns_[place]); });
  }

  __device__ __forceinline__ static float column_value(const ColumnPairs& pairs, int index) {
    const float2 pair = unpack<T>(pairs[index / 4]);
    return index % 2 ? pair.y : pair.x;
  }

  __device__ __forceinline__ void add_bias(int across, Strip& strip) {
#pragma unroll
    for (int i = 0; i < kPerSubtile; ++i) strip[across * kPerSubtile + i] += column_value(bias_, i);
    fetch_columns(p_.c, (across + 1) % kAcross, bias_);
  }

  const Tile& tile_;
  const typename Tile::Params& p_ = tile_.params();
  ColumnPairs bias_, columns_[Inputs::kSize + 1];
};

}  // namespace cutlass_ops::sm90
