#include "core/problem.h"

#include <algorithm>
#include <tuple>

namespace cutlass_ops {
namespace {

// Dimensions count from the last, as broadcasting does.
int64_t size_at(const Strided& tensor, int from_end) {
  return from_end < tensor.rank ? tensor.sizes[tensor.rank - 1 - from_end] : 1;
}

int64_t stride_at(const Strided& tensor, int from_end) {
  return size_at(tensor, from_end) == 1 ? 0 : tensor.strides[tensor.rank - 1 - from_end];
}

Matrix as_matrix(const Strided& tensor, const Strided& result, int64_t rows, int64_t cols) {
  Matrix matrix{stride_at(tensor, 1), stride_at(tensor, 0), 0, kVectorBytes, tensor.dtype};
  while (tensor.address % matrix.alignment != 0) matrix.alignment /= 2;

  int64_t inner = 1;
  for (int dim = 2; dim < result.rank; ++dim) {
    if (size_at(result, dim) == 1) continue;
    if (inner == 1) matrix.batch_stride = stride_at(tensor, dim);
    if (stride_at(tensor, dim) != matrix.batch_stride * inner) {
      return {rows > 1 ? cols : 0, cols > 1, rows * cols, kVectorBytes, tensor.dtype, true};
    }
    inner *= size_at(result, dim);
  }
  return matrix;
}

void fold_batch_into_rows(Problem& problem) {
  const auto follows_on = [&](const Matrix& matrix) {
    return problem.m == 1 || matrix.batch_stride == matrix.row_stride * problem.m;
  };
  if (problem.batch == 1 || problem.b.batch_stride != 0 || problem.a.scattered ||
      problem.batch * problem.m > kMaxExtent || !follows_on(problem.a) || !follows_on(problem.c) ||
      !follows_on(problem.d)) {
    return;
  }
  for (Matrix* matrix : {&problem.a, &problem.c, &problem.d}) {
    if (problem.m == 1) matrix->row_stride = matrix->batch_stride;
    matrix->batch_stride = 0;
  }
  problem.m *= problem.batch;
  problem.batch = 1;
}

auto fields(const Matrix& m) {
  return std::tie(m.row_stride, m.col_stride, m.batch_stride, m.alignment, m.dtype, m.scattered);
}

auto fields(const Problem& p) {
  return std::tuple_cat(std::tie(p.batch, p.m, p.n, p.k, p.has_c, p.precision, p.epilogue.op,
                                 p.epilogue.activation, p.epilogue.keeps_inputs),
                        fields(p.a), fields(p.b), fields(p.c), fields(p.d));
}

}  // namespace

bool operator==(const Problem& left, const Problem& right) { return fields(left) == fields(right); }

Problem describe(const Strided& a, const Strided& b, const std::optional<Strided>& c,
                 const Strided& d, Precision precision) {
  Problem problem;
  problem.m = size_at(d, 1);
  problem.n = size_at(d, 0);
  problem.k = size_at(a, 0);
  for (int dim = 2; dim < d.rank; ++dim) problem.batch *= size_at(d, dim);
  problem.a = as_matrix(a, d, problem.m, problem.k);
  problem.b = as_matrix(b, d, problem.k, problem.n);
  problem.d = as_matrix(d, d, problem.m, problem.n);
  if (c) problem.c = as_matrix(*c, d, problem.m, problem.n);
  problem.has_c = c.has_value();
  problem.precision = precision;
  fold_batch_into_rows(problem);
  return problem;
}

Matrix transposed(Matrix matrix) {
  std::swap(matrix.row_stride, matrix.col_stride);
  return matrix;
}

bool strides_aligned(const Matrix& matrix, int bytes) {
  const int size = size_of(matrix.dtype);
  return matrix.alignment == kVectorBytes && matrix.batch_stride * size % bytes == 0 &&
         std::max(matrix.row_stride, matrix.col_stride) * size % bytes == 0;
}

Problem swapped(const Problem& problem) {
  Problem other = problem;
  std::swap(other.m, other.n);
  other.a = transposed(problem.b);
  other.b = transposed(problem.a);
  other.c = transposed(problem.c);
  other.d = transposed(problem.d);
  return other;
}

Problem unfused(Problem problem) {
  if (problem.epilogue.op == Epilogue::Op::backpropagate) problem.has_c = false;
  problem.epilogue = {};
  return problem;
}

const char* name_of(Activation activation) {
  constexpr const char* kNames[] = {"", "relu", "gelu", "gelu_tanh", "silu"};
  return kNames[int(activation)];
}

const char* name_of(Layout layout) {
  constexpr const char* kNames[] = {"row", "col", "either", "any"};
  return kNames[int(layout)];
}

const char* name_of(Precision precision) {
  constexpr const char* kNames[] = {"ieee", "tf32", "tf32x3"};
  return kNames[int(precision)];
}

}  // namespace cutlass_ops
