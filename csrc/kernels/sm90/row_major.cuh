// A view as TMA sees it.
#pragma once

#include "cutlass_ops/detail/tensor_map.cuh"
#include "kernels/common/launch.h"

namespace cutlass_ops::sm90 {

inline detail::RowMajor row_major(const View& view, Layout layout, int64_t batch, int64_t rows,
                                  int64_t cols) {
  if (layout == Layout::col) return row_major(transposed(view), Layout::row, batch, cols, rows);
  return {view.data, size_of(view.dtype), batch, rows, cols, view.batch_stride, view.row_stride};
}

}  // namespace cutlass_ops::sm90
