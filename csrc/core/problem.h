// A product reduced to what selection needs: one batch dimension, strides and alignments.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "core/types.h"

namespace cutlass_ops {

enum class Precision { ieee, tf32, tf32x3 };

constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max();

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
  // No single stride steps through its batch. It is described as the contiguous copy it needs.
  bool scattered = false;
};

// Operands, a domain and an epilogue.
struct Problem : Domain {
  Matrix a, b, c, d;
  Epilogue epilogue;
  bool has_c = false;
  Precision precision = Precision::ieee;

  DType dtype() const { return a.dtype; }
};

bool operator==(const Problem& left, const Problem& right);

// The operands must broadcast against `d`. A batch that shares b is folded into M where it can be.
Problem describe(const Strided& a, const Strided& b, const std::optional<Strided>& c,
                 const Strided& d, Precision precision);

// The same product computed as d' = b' @ a'.
Problem swapped(const Problem& problem);

// The product that is left when a separate pass does the activation.
Problem unfused(Problem problem);

Matrix transposed(Matrix matrix);

// Whether every row or column starts on a multiple of `bytes`, as far as can be known.
bool strides_aligned(const Matrix& matrix, int bytes);

const char* name_of(Activation activation);
const char* name_of(Layout layout);
const char* name_of(Precision precision);

}  // namespace cutlass_ops
