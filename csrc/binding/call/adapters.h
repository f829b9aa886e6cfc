// The arguments of the ops for low-rank adapters and for 4-bit weights.
#pragma once

#include <cmath>

#include "binding/call/arguments.h"
#include "core/block_limits.h"

namespace cutlass_ops {

// Dynamo may hold a weight's size as a symbol.
inline int64_t fixed_size(const Tensor& tensor, int dim) {
  return tensor.sym_size(dim).guard_int(__FILE__, __LINE__);
}

// Those of one input. Each adds `scale * dropout(x) @ a.T @ b.T` to its own columns of a result.
//
// Their projections t = dropout(x) @ a.T lie side by side, each padded to whole slabs, and
// all to a step of K. A matrix u has each b.T in the rows of its t and the columns of its result,
// and zeros elsewhere. The two share the scale. So t @ u is the low-rank term of the product with
// the base weights.
struct Adapters {
  // For each adapter. Two with one number for their mask drop the same values.
  enum Setting { kScale, kDropout, kMask, kSettings };

  at::TensorList a, b;
  at::ArrayRef<double> settings;
  Tensor seed;  // one int64, if any has dropout
  // Whether the base weights lie as (in, out). A low-rank term must lie as they do.
  bool is_transposed;

  size_t size() const { return a.size(); }
  double dropout(size_t i) const { return settings[i * kSettings + kDropout]; }
  int64_t mask(size_t i) const { return settings[i * kSettings + kMask]; }
  // With dropout's own factor.
  double scale(size_t i) const {
    return dropout(i) < 1 ? settings[i * kSettings + kScale] / (1 - dropout(i)) : 0;
  }
  // The part of that which goes into u and not into t, where it could overflow float16. It is a
  // power of two, so it rounds nothing.
  double scale_of_u(size_t i) const {
    return std::exp2(std::ceil(std::log2(std::max(1.0, std::abs(scale(i))))));
  }
  double scale_of_t(size_t i) const { return scale(i) / scale_of_u(i); }
  bool has_dropout() const {
    for (size_t i = 0; i < size(); ++i) {
      if (dropout(i) > 0) return true;
    }
    return false;
  }

  int64_t rank(size_t i) const { return fixed_size(a[i], 0); }
  int64_t first_rank(size_t i) const {
    return i ? first_rank(i - 1) + round_up(rank(i - 1), kRankStep) : 0;
  }
  int64_t padded_rank() const { return round_up(first_rank(size()), kLowRankStep); }
  // With the padding that follows it.
  int64_t end_rank(size_t i) const { return i + 1 < size() ? first_rank(i + 1) : padded_rank(); }
  Tensor part_of(const Tensor& thin, size_t i) const {
    return thin.narrow(1, first_rank(i), rank(i));
  }
};

// What their backward pass reads. It has x for the gradients of a, and t for those of b.
struct AdapterGrads {
  at::TensorList dy;  // of each one's columns
  Tensor x, t;
};

// And what it gives. dx gains dt @ factors, or with dropout the whole `term`.
struct AdapterResults {
  Tensors da, db;
  Tensor dt, factors, term;
};

// The tensors that go with a weight's codes, in the order of Dequantization's members.
enum Packing { kLevels, kScales, kScaleLevels, kOuterScales, kOffset, kPackingSize };

}  // namespace cutlass_ops
