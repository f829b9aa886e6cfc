#include "core/advantage.h"

#include <algorithm>

#include "core/cost.h"

namespace cutlass_ops {
namespace {

// cuBLAS keeps its pipelined kernels down to this alignment.
constexpr int kFastAlignment = 8;
// Below this one, it loads 16-bit rows one element at a time.
constexpr int kPairAlignment = 4;
constexpr double kMostTinyProducts = 64 * 64 * 64;
constexpr int kMostSmallSide = 32;
constexpr int kMostLongKSide = 64, kLeastLongK = 8192;

bool starts_off(const Matrix& matrix, int bytes) {
  // A broadcast matrix has no pitch, and torch copies it to an aligned one.
  const int64_t pitch = std::max(matrix.row_stride, matrix.col_stride);
  const int step = bytes / size_of(matrix.dtype);
  return pitch > 1 && (matrix.alignment < bytes || pitch % step || matrix.batch_stride % step);
}

bool is_unaligned(const Problem& p) {
  const auto copy_is_hidden = [](const Matrix& operand, int64_t uses) {
    return strides_aligned(operand, kVectorBytes) || uses >= kUsesThatHideALoad;
  };
  const auto slows_cublas = [](const Matrix& own) { return starts_off(own, kFastAlignment); };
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

// The limits come from the times of a thousand random shapes on an H200. Beyond them, hardly any
// product is over 3% slower than cuBLAS's.
const char* kind_that_can_lose(const Problem& p, const Device& device) {
  constexpr double kLeastOfWide = 1.5, kLeastOfNarrow = 8, kMostMicroseconds = 128;
  constexpr double kLeastOfFloat64 = 20;
  constexpr int kLeastNarrowSide = 64, kMostNarrowSide = 128;
  if (wins_by_construction(p)) return nullptr;
  const Floor floor = floor_of(p, device);
  if (p.dtype() == DType::f64) {
    const bool is_large = floor.math >= std::max(floor.memory, kLeastOfFloat64);
    return is_large ? "torch can be faster on large float64 products" : nullptr;
  }
  // torch copies a whole c to the result first, and has no tensor cores for IEEE float32.
  if (p.has_whole_c() || (p.dtype() == DType::f32 && p.precision == Precision::ieee))
    return nullptr;
  if (p.batch > 1) {
    const bool is_odd = size_of(p.dtype()) == 2 &&
                        (starts_off(p.a, kPairAlignment) || starts_off(p.b, kPairAlignment));
    const bool gains = std::max({p.m, p.n, p.k}) < kLeastNarrowSide || is_odd;
    return gains ? nullptr : "torch can be faster on batches of all but small or odd matrices";
  }
  const int64_t side = std::min(p.m, p.n);
  const double least = side > kMostNarrowSide ? kLeastOfWide : kLeastOfNarrow;
  const double microseconds = floor.longer();
  const bool ties = size_of(p.dtype()) == 2 && p.is_aligned() && side >= kLeastNarrowSide &&
                    microseconds >= least && microseconds < kMostMicroseconds;
  return ties ? "torch can be faster on aligned 16-bit products of a few waves" : nullptr;
}

}  // namespace cutlass_ops
