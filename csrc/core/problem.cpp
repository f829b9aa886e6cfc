#include "core/problem.h"

#include <algorithm>
#include <tuple>

namespace cutlass_ops {
namespace {

// In elements: the launch of a copy, and what copying one costs.
constexpr double kCopyStart = 4e6, kCopyCost = 4;
// So many products of int8 add up to 2^23 at most.
constexpr int64_t kExactInFloat = 512;

// Dimensions count from the last, as broadcasting does.
int64_t size_at(const Strided& tensor, int from_end) {
  return from_end < tensor.rank ? tensor.sizes[tensor.rank - 1 - from_end] : 1;
}

int64_t stride_at(const Strided& tensor, int from_end) {
  return size_at(tensor, from_end) == 1 ? 0 : tensor.strides[tensor.rank - 1 - from_end];
}

// `lacks` is the role that an operand has K in place of, or `batch` for c and d.
Matrix as_matrix(const Strided& tensor, const Strided& result, const Folding& folding,
                 Folding::Role lacks) {
  int64_t strides[3] = {}, extents[3] = {1, 1, 1};
  bool scattered = false, varies = false;
  for (int dim = 0; dim < result.rank; ++dim) {
    const Folding::Role role = folding.role_of(dim);
    const bool is_lacked = role == lacks && role != Folding::batch;
    const int64_t size = !is_lacked ? size_at(result, dim) : dim < 2 ? size_at(tensor, dim) : 1;
    if (size == 1) continue;
    if (extents[role] == 1) strides[role] = stride_at(tensor, dim);
    scattered |= stride_at(tensor, dim) != strides[role] * extents[role];
    varies |= role == Folding::batch && stride_at(tensor, dim) != 0;
    extents[role] *= size;
  }
  if (const auto [batch, rows, cols] = extents; scattered) {
    return {rows > 1 ? cols : 0, cols > 1, varies * rows * cols, kVectorBytes, tensor.dtype, true};
  }
  Matrix matrix{strides[Folding::rows], strides[Folding::cols], strides[Folding::batch],
                kVectorBytes, tensor.dtype};
  while (tensor.address % matrix.alignment != 0) matrix.alignment /= 2;
  return matrix;
}

// Roughly, the elements that a form of a product moves beyond what every form must.
double waste_of(const Problem& p) {
  const double batch = p.batch, m = p.m, n = p.n, k = p.k;
  const auto copying = [&](const Matrix& matrix, double elements) {
    return matrix.scattered * (kCopyStart + kCopyCost * batch * elements);
  };
  return copying(p.a, m * k) + copying(p.b, k * n) + copying(p.c, m * n) + copying(p.d, m * n) +
         batch * k * (m * (n < kUsesThatHideALoad) + n * (m < kUsesThatHideALoad));
}

auto fields(const Matrix& m) {
  return std::tie(m.row_stride, m.col_stride, m.batch_stride, m.alignment, m.dtype, m.scattered);
}

auto fields(const Problem& p) {
  return std::tuple_cat(
      std::tie(p.batch, p.m, p.n, p.k, p.grouped, p.symmetric, p.gathers_a, p.bounded, p.has_c,
               p.precision, p.epilogue.index, p.epilogue.activation, p.epilogue.saves,
               p.suits_fusion, p.segments.axis, p.segments.extents[0], p.segments.extents[1],
               p.segments.extents[2], p.segments.low_rank, p.a_scaling.outer, p.a_scaling.k,
               p.b_scaling.outer, p.b_scaling.k, p.b_scaling.marked),
      fields(p.a), fields(p.b), fields(p.c), fields(p.d));
}

}  // namespace

bool operator==(const Problem& left, const Problem& right) { return fields(left) == fields(right); }

Problem describe(const Strided& a, const Strided& b, const std::optional<Strided>& c,
                 const Strided& d, Precision precision, Grouped grouped, bool symmetric) {
  const auto folded = [&](Folding folding) {
    Problem problem;
    problem.folding = folding;
    problem.m = problem.n = 1;
    problem.k = size_at(a, 0);
    int64_t* const extents[] = {&problem.batch, &problem.m, &problem.n};
    for (int dim = 0; dim < d.rank; ++dim) *extents[folding.role_of(dim)] *= size_at(d, dim);
    problem.a = as_matrix(a, d, folding, Folding::cols);
    problem.b = as_matrix(b, d, folding, Folding::rows);
    problem.d = as_matrix(d, d, folding, Folding::batch);
    if (c) problem.c = as_matrix(*c, d, folding, Folding::batch);
    problem.has_c = c.has_value();
    problem.precision = precision;
    return problem;
  };
  Problem best = folded({});
  best.grouped = grouped;
  best.symmetric = symmetric;
  if (best.batch <= 1 || best.is_grouped() || symmetric) return best;

  uint64_t share_b = 0, share_a = 0;
  for (int dim = 2; dim < std::min(d.rank, 64); ++dim) {
    if (size_at(d, dim) == 1) continue;
    const uint64_t bit = uint64_t{1} << dim;
    stride_at(b, dim) == 0 ? share_b |= bit : share_a |= bit * (stride_at(a, dim) == 0);
  }
  const auto weigh = [&](Folding folding) {
    const Problem other = folded(folding);
    if (std::max(other.m, other.n) <= kMaxExtent && waste_of(other) <= waste_of(best)) best = other;
  };
  if (share_a) weigh({0, share_a});
  if (share_b) weigh({share_b, 0});
  if (share_a && share_b) weigh({share_b, share_a});
  return best;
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

bool Problem::is_aligned() const {
  return strides_aligned(a, kVectorBytes) && strides_aligned(b, kVectorBytes) &&
         n * size_of(dtype()) % kVectorBytes == 0;
}

bool has_whole_vectors(const Matrix& matrix, int64_t length) {
  return strides_aligned(matrix, kVectorBytes) &&
         length * size_of(matrix.dtype) % kVectorBytes == 0;
}

bool lies_alike(const Matrix& first, const Matrix& other) {
  const auto alike = [&](int64_t Matrix::* stride) {
    const int64_t bytes = other.*stride * size_of(other.dtype);
    return first.*stride <= 1 ? other.*stride == first.*stride
                              : bytes > 0 && bytes % kVectorBytes == 0;
  };
  return other.alignment == kVectorBytes && !other.scattered && alike(&Matrix::row_stride) &&
         alike(&Matrix::col_stride) && alike(&Matrix::batch_stride);
}

Problem swapped(const Problem& problem) {
  Problem other = problem;
  std::swap(other.m, other.n);
  std::swap(other.a_scaling, other.b_scaling);
  other.a = transposed(problem.b);
  other.b = transposed(problem.a);
  other.c = transposed(problem.c);
  other.d = transposed(problem.d);
  return other;
}

Problem unfused(Problem problem) {
  if (!problem.has_fusion()) return problem;
  problem.has_c &= problem.epilogue.spec().has_bias;
  if (problem.segments.along(Segments::k)) {
    problem.k = problem.segments.extents[0];
    problem.d.dtype = accumulator_of(problem.dtype());
  } else if (problem.segments.count > problem.epilogue.accumulators()) {
    problem.n = problem.segments.extents[0];
    problem.d.row_stride = problem.m > 1 ? problem.n : 0;
  }
  problem.bounded = Bounded::no;
  problem.segments = {};
  problem.epilogue = {};
  problem.suits_fusion = false;
  return problem;
}

Problem as_fused(Problem problem) {
  problem.n *= problem.epilogue.accumulators();
  return problem;
}

Problem widened(const Problem& problem) {
  const Scaling::Span span = problem.span_of_k();
  Problem part{problem};
  part.a.dtype = part.b.dtype =
      span == Scaling::one || problem.is_grouped() ? DType::f32 : DType::f16;
  part.d.dtype = DType::f32;
  part.a_scaling = part.b_scaling = {};
  part.has_c = false;
  if (problem.is_grouped()) return part;
  if (span == Scaling::all && problem.dtype() == DType::i8)
    part.k = std::min(part.k, kExactInFloat);
  if (span == Scaling::block) part.k = kScaleBlock;
  return part;
}

Problem accumulating(Problem problem, int64_t k) {
  problem.k = k;
  problem.has_c = true;
  problem.c = problem.d;
  return problem;
}

const char* name_of(Activation activation) {
  constexpr const char* kNames[] = {"", "relu", "gelu", "gelu_tanh", "silu", "tanh"};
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
