// How a part of a batch of matrices lies in shared memory, for kernels that take any alignment.
#pragma once

#include "core/problem.h"
#include "core/staging.h"

namespace cutlass_ops {

// Whether a matrix has contiguous rows or columns, and which.
std::optional<Layout> major_order(const Matrix& matrix, int64_t rows, int64_t cols);

// The layout of up to `matrices` x `rows` x `cols` of a matrix that has a major_order().
// `rows` and `cols` must not exceed `all_rows` and `all_cols`.
SmemLayout smem_layout_of(const Matrix& matrix, int64_t all_rows, int64_t all_cols, int matrices,
                          int rows, int cols);

}  // namespace cutlass_ops
