// What the store driver asks of an epilogue's functor, which maps registers to registers:
//
//   struct Name : spec::Name {
//     __device__ Out operator()(float accumulator, In in) const;
//   };
//
// spec::Name is generated from the entry in csrc/menu/epilogues.py. In has a member for each input
// and scalar, and Out for each output. There is an argument for each of the entry's accumulators.
//
// A functor with TILE outputs may have state, since a lane keeps one for each of its rows of a
// tile. It must also have these, and no other functor may:
//
//   // Sees the lane's values before operator() does, and may change them. Value i lies in column
//   // first + column_of(i) of the n, and four lanes share the row. T is the outputs' type.
//   template <class T, int kCount>
//   __device__ void begin_row(float (&accumulators)[kCount], int first, int n, In in);
//   __device__ TileOut end_row();
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/common/activation.cuh"

namespace cutlass_ops {

template <int kValue>
using Index = std::integral_constant<int, kValue>;

template <Field... kKinds>
struct Fields {
  static constexpr int kSize = sizeof...(kKinds);

  // Of those that come before `end`.
  __host__ __device__ static constexpr int count(Field kind, int end = kSize) {
    int place = 0, found = 0;
    ((found += place++ < end && kKinds == kind), ...);
    return found;
  }
  __host__ __device__ static constexpr bool is(int place, Field kind) {
    return count(kind, place + 1) > count(kind, place);
  }
  // Of the same, those that pass through shared memory.
  __host__ __device__ static constexpr int staged(int end = kSize) {
    return count(Field::element, end) + count(Field::saved, end);
  }
};

template <class Visit, int... kPlaces>
__device__ __forceinline__ void for_each_of(std::integer_sequence<int, kPlaces...>, Visit visit) {
  (visit(Index<kPlaces>{}), ...);
}

template <int kCount, class Visit>
__device__ __forceinline__ void for_each_index(Visit visit) {
  for_each_of(std::make_integer_sequence<int, kCount>{}, visit);
}

template <class List, Field... kKinds, class Visit>
__device__ __forceinline__ void for_each_field(Visit visit) {
  for_each_index<List::kSize>([&](auto place) {
    if constexpr ((List::is(decltype(place)::value, kKinds) || ...)) visit(place);
  });
}

// These stand where a functor has no hooks, so that the check can tell.
struct Functor {
  static constexpr Index<0> begin_row{}, end_row{};
};

template <class F, class = void>
constexpr bool kHasRowHooks = true;
template <class F>
constexpr bool kHasRowHooks<F, std::enable_if_t<F::begin_row.value == F::end_row.value>> = false;

// What the driver cannot serve, or would leave uncalled, must not compile.
template <class F>
constexpr bool check_functor() {
  using Inputs = typename F::Inputs;
  using Outputs = typename F::Outputs;
  constexpr int kOfTiles = Outputs::count(Field::tile), kSums = Outputs::count(Field::row_sum);
  constexpr int kOfRows = Inputs::count(Field::row) + Inputs::count(Field::index);
  using In = typename F::In;
  using Out = typename F::Out;
  static_assert(F::kAccumulators == 1 ? std::is_invocable_r_v<Out, F&, float, In>
                                      : std::is_invocable_r_v<Out, F&, float, float, In>,
                "operator() must take each accumulator and then In, and give Out");
  static_assert(std::max({Inputs::kSize, Outputs::kSize, F::kScalars}) <= kMaxFields);
  static_assert(
      Inputs::count(Field::element) + Inputs::count(Field::column) + kOfRows == Inputs::kSize &&
          Outputs::staged() + kSums + kOfTiles == Outputs::kSize,
      "a kind of output is among the inputs, or the reverse");
  static_assert(
      Outputs::is(0, Field::element) && Outputs::count(Field::tile, Outputs::kSize - kOfTiles) == 0,
      "the first output must be an ELEMENT, and those of a TILE come last");
  static_assert(kOfTiles > 0 || (!kHasRowHooks<F> && std::is_empty_v<F>),
                "only a functor with TILE outputs may have begin_row, end_row or state");
  static_assert(kOfTiles == 0 || kHasRowHooks<F>, "TILE outputs need begin_row and end_row");
  static_assert(F::kAccumulators == 1 || (F::kAccumulators == 2 && !F::kHasBias && kOfTiles == 0),
                "there are at most two accumulators, which take no bias and no TILE output");
  static_assert(!F::kTakesGroups || kOfRows + kSums + kOfTiles == 0,
                "groups have no values for each row");
  static_assert(!F::kPadsRows || Inputs::kSize == kOfRows && Outputs::staged() + kSums == 1,
                "only the bias and the result are padded");
  return true;
}

// In wgmma's layout, a lane has two neighbouring columns of every eight, in each of two rows.
__device__ constexpr int column_of(int index_in_row) {
  return index_in_row / 2 * 8 + index_in_row % 2;
}
__device__ constexpr int row_of(int index) { return index / 2 % 2; }

}  // namespace cutlass_ops
