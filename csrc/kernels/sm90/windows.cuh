// TMA stops only at the edges of a matrix, so a group's edge is made one. The rows that are grouped
// become a batch of overlapping windows, each one row after the last. For groups in M:
//
//     rows of the result           0    3       9          groups end at 3 and 9
//                                  [aaa | bbbbbb | ...
//     window 3         [............aaa]                   TMA drops what lies past a window,
//     window 9                [.....aaa   bbbbbb]          so a tile of group a never writes b
#pragma once

#include "core/group_limits.h"
#include "cutlass_ops/detail/tensor_map.cuh"
#include "kernels/common/launch.h"

namespace cutlass_ops::sm90 {

// For groups in K, window b starts at row b. A group's first step starts so far before it, where
// TMA gives zeros, that its last step ends with the group.
inline Launch with_operands_in_windows(Launch launch) {
  if (launch.grouped != Grouped::in_k || size_of(launch.a.dtype) == 1) return launch;
  launch.a.batch_stride = launch.a.col_stride;
  launch.b.batch_stride = launch.b.row_stride;
  launch.batch = launch.k;
  return launch;
}

constexpr int window_rows(int64_t m) { return round_up(m, kWindowStep); }

// A matrix that is laid out along M, for a launch that is in windows already. The first window lies
// wholly before its memory.
inline View in_windows(View view, const Launch& launch) {
  if (launch.grouped != Grouped::in_m) return view;
  const uintptr_t back = launch.m * view.row_stride * size_of(view.dtype);
  view.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) - back);
  view.batch_stride = view.row_stride;
  return view;
}

// For groups in M, window e of the result ends at row e.
inline Launch with_result_in_windows(Launch launch) {
  if (launch.grouped != Grouped::in_m) return launch;
  launch.batch = launch.m + 1;
  launch.m = window_rows(launch.m);
  launch.out.d = in_windows(launch.out.d, launch);
  return launch;
}

// The fourth coordinate of every store of a row that can serve groups in M.
inline int outer_coordinate(Grouped grouped) { return grouped == Grouped::in_m ? kWindowStep : 0; }

// TMA can fault if a map's base is not in memory. So for groups the base is the result's true
// start, and the fourth coordinate leads back from it, by a product that wraps around 64 bits.
// Hopper does that, but the driver's manual does not promise it. A dense result's fourth dimension
// has one entry, so its addresses never wrap.
inline detail::RowMajor from_true_start(detail::RowMajor view, Grouped grouped) {
  view.outer_extent = outer_coordinate(grouped) + 1;
  if (grouped != Grouped::in_m) return view;
  constexpr uint64_t kFullTurn = -uint64_t{kWindowStep} / kWindowStep + 1;
  const uint64_t back = view.rows * view.row_stride * view.element_bytes;
  view.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) + back);
  view.outer_stride_bytes = (kFullTurn - back / kWindowStep) % kFullTurn;
  return view;
}

}  // namespace cutlass_ops::sm90
