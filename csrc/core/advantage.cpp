#include "core/advantage.h"

#include <algorithm>

namespace cutlass_ops {
namespace {

// cuBLAS keeps its pipelined kernels down to this alignment.
constexpr int kFastAlignment = 8;
constexpr double kMostTinyProducts = 64 * 64 * 64;
constexpr int kMostSmallSide = 32;
constexpr int kMostLongKSide = 64, kLeastLongK = 8192;

bool slows_cublas(const Matrix& matrix) {
  // A broadcast matrix has no pitch, and torch copies it to an aligned one.
  const int64_t pitch = std::max(matrix.row_stride, matrix.col_stride);
  const int step = kFastAlignment / size_of(matrix.dtype);
  return pitch > 1 &&
         (matrix.alignment < kFastAlignment || pitch % step || matrix.batch_stride % step);
}

bool is_unaligned(const Problem& p) {
  const auto copy_is_hidden = [](const Matrix& operand, int64_t uses) {
    return strides_aligned(operand, kVectorBytes) || uses >= kUsesThatHideALoad;
  };
  // cuBLAS has other kernels for vectors.
  return size_of(p.dtype()) == 2 && std::min({p.m, p.n, p.k}) > 1 &&
         (slows_cublas(p.a) || slows_cublas(p.b) || slows_cublas(p.d)) &&
         copy_is_hidden(p.a, p.n) && copy_is_hidden(p.b, p.m);
}

}  // namespace

bool has_timed_kernels(const Menu& menu, const Device& device, DType dtype, Precision precision) {
  const auto& built = menu.binary_archs;
  const bool needs_float64 = size_of(dtype) > 2 && precision == Precision::ieee;
  return device.arch == 90 && std::find(built.begin(), built.end(), 90) != built.end() &&
         (!needs_float64 || device.has_fast_float64());
}

bool wins_by_construction(const Problem& p) {
  const bool tiny = double(p.batch) * p.m * p.n * p.k <= kMostTinyProducts;
  const bool small_batch = std::max({p.m, p.n, p.k}) <= kMostSmallSide;
  const bool long_k = std::max(p.m, p.n) <= kMostLongKSide && p.k / kLeastLongK >= p.batch;
  return tiny || small_batch || long_k || is_unaligned(p) || p.gains_by_symmetry();
}

}  // namespace cutlass_ops
