// A product reduced to what selection needs: one batch dimension, strides and alignments.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "core/bound.h"
#include "core/epilogue.h"
#include "core/types.h"

namespace cutlass_ops {

enum class Precision { ieee, tf32, tf32x3 };

constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max();
// With so many uses of each element, a product need not wait for memory.
constexpr int kUsesThatHideALoad = 256;

// A tensor of any rank, borrowed from its owner.
struct Strided {
  const int64_t* sizes;
  const int64_t* strides;
  int rank;
  uintptr_t address;
  DType dtype;
};

// Strides are in elements, and 0 along an extent of 1 or a broadcast.
struct Matrix {
  int64_t row_stride = 0, col_stride = 0, batch_stride = 0;
  int alignment = kVectorBytes;  // of the pointer, in bytes
  DType dtype = DType::f32;
  // No single stride steps through its batch, its rows or its columns. It is described as the
  // contiguous copy it needs.
  bool scattered = false;
};

// The batch dimensions of the result that count as more rows, since they share b, or as more
// columns, since they share a. Bit i is dimension i from the last.
struct Folding {
  enum Role { batch, rows, cols };
  uint64_t into_rows = 0, into_cols = 0;

  Role role_of(int from_end) const {
    if (from_end < 2) return from_end == 1 ? rows : cols;
    const uint64_t bit = from_end < 64 ? uint64_t{1} << from_end : 0;
    return into_rows & bit ? rows : into_cols & bit ? cols : batch;
  }
};

// How many values of an 8-bit operand share a scale: along its M or N, and along K.
struct Scaling {
  enum Span { all, block, one };
  Span outer = all, k = all;
  // Of a scale for each single one, in each block of K: the 128 of a square are equal, unless the
  // first is negative. The widest tile has no room for more than that first one.
  bool marked = false;
};

// Operands, a domain and an epilogue.
struct Problem : Domain {
  Folding folding;  // of the tensors, which a plan does not depend on
  // Of segments, a and b describe the first. With an epilogue, d is its first output, and c its
  // bias or else its first input for each element. N is then that of the result.
  Matrix a, b, c, d;
  Segments segments;
  Epilogue epilogue;
  // Whether the other segments lie as the first does, and the epilogue's inputs in whole vectors.
  bool suits_fusion = false;
  bool has_c = false;
  bool symmetric = false;  // whether b is a's transpose
  bool gathers_a = false;  // whether a list names the rows of a, which only some kernels can do
  Bounded bounded = Bounded::no;  // which a plan may ignore
  Precision precision = Precision::ieee;
  Scaling a_scaling, b_scaling;

  // That of its kernels. Those of e4m3 also take e5m2, on either side.
  DType dtype() const { return a.dtype == DType::e5m2 ? DType::e4m3 : a.dtype; }
  bool has_fusion() const {
    return !epilogue.is_linear() || segments.count > 1 || segments.low_rank;
  }
  bool has_whole_c() const { return has_c && c.row_stride != 0 && c.col_stride != 0; }
  bool is_scaled() const { return size_of(a.dtype) == 1; }
  bool widens_result() const { return size_of(a.dtype) == 2 && d.dtype == DType::f32; }
  // Whether the rows or columns of a, b and a contiguous result of a's dtype all start on vectors.
  bool is_aligned() const;
  // Then half of the work outweighs whatever was timed of a plain product of its shape.
  bool gains_by_symmetry() const { return symmetric && std::min(m, k) >= 1024; }
  Scaling::Span span_of_k() const { return std::max(a_scaling.k, b_scaling.k); }
};

inline bool has_product(const Domain& domain) {
  return domain.batch > 0 && domain.m > 0 && domain.n > 0 && domain.k > 0;
}

bool operator==(const Problem& left, const Problem& right);

// The operands must broadcast against `d`. A batch that shares an operand is folded into one
// product, unless the copies that this takes would cost more than they save, or it is symmetric.
Problem describe(const Strided& a, const Strided& b, const std::optional<Strided>& c,
                 const Strided& d, Precision precision, Grouped grouped = Grouped::no,
                 bool symmetric = false);

// The same product computed as d' = b' @ a'.
Problem swapped(const Problem& problem);

// The first product of a call whose segments and epilogue run one by one.
Problem unfused(Problem problem);

// The product that a fusing kernel computes: with the columns of all its accumulators.
Problem as_fused(Problem problem);

// Where no 8-bit kernel serves a problem: a part of K that has one scale, as float16 copies
// multiply it into float32 sums. A scale for each value of K takes float32 copies that include it.
Problem widened(const Problem& problem);

// The product that adds `k` more values of K to the result.
Problem accumulating(Problem problem, int64_t k);

Matrix transposed(Matrix matrix);

// Whether every row or column starts on a multiple of `bytes`, as far as can be known.
bool strides_aligned(const Matrix& matrix, int bytes);

// Whether its rows or columns, which have `length` elements, consist of whole aligned vectors.
bool has_whole_vectors(const Matrix& matrix, int64_t length);

// Whether a kernel that reads `first` in place by TMA can read `other` so too.
bool lies_alike(const Matrix& first, const Matrix& other);

const char* name_of(Activation activation);
const char* name_of(Layout layout);
const char* name_of(Precision precision);

}  // namespace cutlass_ops
