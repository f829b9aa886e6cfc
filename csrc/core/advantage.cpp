#include "core/advantage.h"

#include <algorithm>

#include "core/cost.h"
#include "core/work.h"

namespace cutlass_ops {
namespace {

// cuBLAS keeps its pipelined kernels down to this alignment.
constexpr int kFastAlignment = 8;
// Below this one, it loads 16-bit rows one element at a time.
constexpr int kPairAlignment = 4;
constexpr double kMostTinyProducts = 64 * 64 * 64, kLeastUnalignedProducts = 1 << 27;
constexpr int kMostSmallSide = 32, kLeastLargeExtent = 256, kLeastLongK = 8192;

double products_of(const Problem& p) { return double(p.batch) * p.m * p.n * p.k; }

bool starts_off(const Matrix& matrix, int bytes) {
  // A broadcast matrix has no pitch, and torch copies it to an aligned one.
  const int64_t pitch = std::max(matrix.row_stride, matrix.col_stride);
  const int step = bytes / size_of(matrix.dtype);
  return pitch > 1 && (matrix.alignment < bytes || pitch % step || matrix.batch_stride % step);
}

bool is_unaligned(const Problem& p) {
  const auto slows_cublas = [](const Matrix& own) { return starts_off(own, kFastAlignment); };
  const bool copies = !strides_aligned(p.a, kVectorBytes) || !strides_aligned(p.b, kVectorBytes);
  // cuBLAS has other kernels for vectors.
  const int64_t least_side = copies ? kUsesThatHideALoad : 2;
  return size_of(p.dtype()) == 2 && (slows_cublas(p.a) || slows_cublas(p.b) || slows_cublas(p.d)) &&
         std::min(p.m, p.n) >= least_side && p.k >= kLeastLargeExtent &&
         products_of(p) >= kLeastUnalignedProducts;
}

bool is_winning_batch(const Problem& p, const Device& device) {
  constexpr int kMostSide = 63;
  constexpr double kLeastOddMicroseconds = 4;
  const bool is_odd = size_of(p.dtype()) == 2 &&
                      (starts_off(p.a, kPairAlignment) || starts_off(p.b, kPairAlignment)) &&
                      floor_of(p, device).longer() >= kLeastOddMicroseconds;
  return !p.has_whole_c() && (std::max({p.m, p.n, p.k}) <= kMostSide || is_odd);
}

// cuBLAS is at its best on aligned 16-bit operands, where only many waves make up for our start.
bool is_winning_large(const Problem& p, const Device& device) {
  constexpr double kLeastMicroseconds = 5, kLeastAlignedMicroseconds = 128;
  const double microseconds = floor_of(p, device).longer();
  if (std::min({p.m, p.n, p.k}) < kLeastLargeExtent || microseconds < kLeastMicroseconds)
    return false;
  if (size_of(p.dtype()) > 2 || !p.is_aligned() || p.has_whole_c()) return true;
  const auto fills_sectors = [](const Matrix& own) {
    return strides_aligned(own, cost::kSectorBytes);
  };
  return microseconds >= kLeastAlignedMicroseconds && fills_sectors(p.a) && fills_sectors(p.b) &&
         fills_sectors(p.d);
}

}  // namespace

bool has_timed_kernels(const Menu& menu, const Device& device, DType dtype, Precision precision) {
  const auto& built = menu.binary_archs;
  const bool needs_float64 = size_of(dtype) > 2 && precision == Precision::ieee;
  return device.arch == 90 && std::find(built.begin(), built.end(), 90) != built.end() &&
         (!needs_float64 || device.has_fast_float64());
}

bool wins_by_construction(const Problem& p) {
  const bool tiny = products_of(p) <= kMostTinyProducts;
  const bool small_batch = std::max({p.m, p.n, p.k}) <= kMostSmallSide && !p.has_whole_c();
  const bool long_k = std::max(p.m, p.n) <= kMostSmallSide && p.k / kLeastLongK >= p.batch;
  return tiny || small_batch || long_k || is_unaligned(p) || p.gains_by_symmetry();
}

// The limits come from the times of 1,300 random shapes on an H200.
bool wins_where_timed(const Problem& p, const Device& device) {
  constexpr int kMostDecodingRows = 64, kLeastDecodingK = 512;
  constexpr int kMostKUnderC = 1024, kLeastFloat32K = 129;
  if (wins_by_construction(p)) return true;
  if (p.batch > 1) return is_winning_batch(p, device);
  const int64_t side = std::min(p.m, p.n);
  // torch has no tensor cores for IEEE float32.
  if (p.dtype() == DType::f32 && p.precision == Precision::ieee)
    return side > 1 && p.k >= kLeastFloat32K;
  if (p.dtype() == DType::f64) return false;
  if (size_of(p.dtype()) == 2 && p.is_aligned()) {
    const bool is_along_k = p.a.col_stride == 1 && p.b.row_stride == 1;
    if (is_along_k && side <= kMostDecodingRows && p.k >= kLeastDecodingK) return true;
    // torch copies a whole c to the result first.
    if (p.has_whole_c() && p.k <= kMostKUnderC) return true;
  }
  return is_winning_large(p, device);
}

}  // namespace cutlass_ops
