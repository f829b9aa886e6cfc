// TMA stops only at the edges of a matrix, so a group's edge is made one. The rows that are grouped
// become a batch of overlapping windows, each one row after the last and as long as all of them.
//
// In M, window e ends at row e. A tile of a group that ends there neither reads nor writes past it.
// In K, window b starts at row b. A group's first step starts so far before it, where TMA gives
// zeros, that its last step ends with the group.
#pragma once

#include <algorithm>

#include "kernels/common/launch.h"

namespace cutlass_ops::sm90 {

// Windows cannot lie along the contiguous dimension, whose strides would be unaligned.
template <class Row>
constexpr Grouped kGroupedOf = sizeof(typename Row::Element) != 2 || Row::kStreamK ? Grouped::no
                               : Row::kLayoutA == Layout::row                      ? Grouped::in_m
                               : Row::kLayoutB == Layout::row                      ? Grouped::in_k
                                                                                   : Grouped::no;

inline Launch in_windows(Launch launch) {
  if (launch.grouped == Grouped::no) return launch;
  if (launch.grouped == Grouped::in_k) {
    launch.a.batch_stride = launch.a.col_stride;
    launch.b.batch_stride = launch.b.row_stride;
    launch.batch = std::max(launch.batch, launch.k + 1);
    return launch;
  }
  const auto move_back = [&](auto*& pointer, int64_t row_bytes) {
    using Pointer = std::remove_reference_t<decltype(pointer)>;
    pointer = Pointer(reinterpret_cast<uintptr_t>(pointer) - launch.m * row_bytes);
  };
  const auto slide = [&](View& view, auto*&... laid_out_alike) {
    const int64_t row_bytes = view.row_stride * size_of(view.dtype);
    view.batch_stride = view.row_stride;
    (move_back(view.data, row_bytes), ..., move_back(laid_out_alike, row_bytes));
  };
  Extras& extras = launch.extras;
  extras.rows_of_a ? move_back(extras.rows_of_a, sizeof(int32_t)) : slide(launch.a);
  slide(launch.out.d, extras.outputs[0], extras.outputs[1]);
  if (launch.epilogue.is_backward()) slide(launch.out.c, extras.paired);
  launch.batch = std::max(launch.batch, launch.m) + 1;
  return launch;
}

}  // namespace cutlass_ops::sm90
