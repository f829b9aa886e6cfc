#include "core/smem_layout.h"

namespace cutlass_ops {
namespace {

// Steps of such a size would send the lanes of a warp to few banks.
bool crowds_banks(int64_t bytes) { return bytes % (2 * kVectorBytes) == 0; }

// The distance in bytes between pieces of `length` bytes that lie `stride` bytes apart. Copies move
// whole vectors, so unaligned pieces need room on both sides.
int pitch_apart(int length, int64_t stride, bool aligned) {
  const int room = aligned ? length : length + 2 * (kVectorBytes - 1);
  const int pitch =
      room + (stride % kVectorBytes - room % kVectorBytes + kVectorBytes) % kVectorBytes;
  return crowds_banks(pitch) ? pitch + kVectorBytes : pitch;
}

}  // namespace

std::optional<Layout> major_order(const Matrix& matrix, int64_t rows, int64_t cols) {
  if (matrix.col_stride == 1) return Layout::row;
  if (matrix.row_stride == 1) return Layout::col;
  if (cols == 1) return Layout::row;
  if (rows == 1) return Layout::col;
  return std::nullopt;
}

SmemLayout smem_layout_of(const Matrix& matrix, int64_t all_rows, int64_t all_cols, int matrices,
                          int rows, int cols) {
  SmemLayout smem;
  smem.by_column = major_order(matrix, all_rows, all_cols) == Layout::col;
  const int size = size_of(matrix.dtype);
  // As stored, the rows of a column-major matrix are its columns.
  const int stored_rows = smem.by_column ? cols : rows;
  const int length = (smem.by_column ? rows : cols) * size;
  const bool full_contiguous = smem.by_column ? rows == all_rows : cols == all_cols;
  const bool full_strided = smem.by_column ? cols == all_cols : rows == all_rows;
  const int64_t ld_bytes = (smem.by_column ? matrix.col_stride : matrix.row_stride) * size;
  const int64_t batch_stride = matrix.batch_stride * size;
  if (batch_stride == 0) matrices = 1;

  const auto fits = [](int64_t bytes) { return bytes % kVectorBytes == 0; };
  const bool tiles_aligned = matrix.alignment == kVectorBytes && fits(batch_stride) &&
                             (full_contiguous || fits(length)) &&
                             (full_strided || fits(stored_rows * ld_bytes));
  const bool rows_join = stored_rows == 1 || (full_contiguous && ld_bytes == length &&
                                              (length <= 32 || !crowds_banks(length)));
  const bool aligned = tiles_aligned && (rows_join || fits(ld_bytes));
  smem.row_pitch = rows_join ? length : pitch_apart(length, ld_bytes, aligned);
  const int span = (stored_rows - 1) * smem.row_pitch + length;
  const bool matrices_join =
      rows_join && full_contiguous && full_strided && batch_stride == span && !crowds_banks(span);
  smem.matrix_pitch = matrices == 1   ? 0
                      : matrices_join ? span
                                      : pitch_apart(span, batch_stride, aligned);

  smem.runs_per_matrix = rows_join ? 1 : stored_rows;
  smem.runs = matrices_join ? 1 : matrices * smem.runs_per_matrix;
  smem.rows_join = rows_join;
  smem.matrices_join = matrices_join;
  const int extent = (matrices - 1) * smem.matrix_pitch + span;
  const int slack = aligned ? 0 : kVectorBytes - size;
  smem.vectors_per_run = ceil_div((matrices_join ? extent
                                   : rows_join   ? span
                                                 : length) +
                                      slack,
                                  kVectorBytes);
  smem.bytes = round_up(extent + slack, kVectorBytes);
  return smem;
}

}  // namespace cutlass_ops
