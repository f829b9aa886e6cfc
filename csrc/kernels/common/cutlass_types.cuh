// This project's element types and layouts, as CUTLASS spells them.
#pragma once

#include "cute/container/tuple.hpp"
#include "cutlass/layout/matrix.h"
#include "cutlass_ops/detail/cutlass_element.cuh"
#include "kernels/common/output.cuh"

namespace cutlass_ops {

using detail::CutlassElement;

template <Layout kLayout>
using CutlassLayout = std::conditional_t<kLayout == Layout::row, cutlass::layout::RowMajor,
                                         cutlass::layout::ColumnMajor>;

template <Layout kLayout>
int64_t leading_dimension(const View& view) {
  return kLayout == Layout::row ? view.row_stride : view.col_stride;
}

// The 3.x stride of an (M or N, K, batch) operand. make_cute_packed_stride overflows int32.
template <class Stride, Layout kLayout>
Stride operand_stride(const View& view) {
  Stride stride{};
  constexpr bool kMajorK = std::is_integral_v<std::decay_t<decltype(cute::get<0>(stride))>>;
  cute::get<kMajorK ? 0 : 1>(stride) = leading_dimension<kLayout>(view);
  cute::get<2>(stride) = view.batch_stride;
  return stride;
}

}  // namespace cutlass_ops
