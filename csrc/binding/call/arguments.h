// The arguments of gemm, and the checks that every device and the fake kernel share.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "core/select.h"

namespace cutlass_ops {

using at::Scalar;
using at::ScalarType;
using at::Tensor;
using Tensors = std::vector<Tensor>;
using OptionalTensor = std::optional<Tensor>;
using OptionalName = std::optional<std::string_view>;

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

struct Scaled {
  OptionalTensor a, b;
  bool fast_sums;
  bool marked = false;  // of b's, as Scaling has it
};

// All the segments, and what the epilogue reads. Its bias is the call's c.
struct Fusion {
  Epilogue epilogue;
  at::TensorList a, b, inputs;
  at::ArrayRef<double> scalars;
  at::TensorList low_rank = {};  // the two factors of a further term, if there is one
};

// Borrowed from the caller, for the length of one call.
struct Arguments {
  const Tensor &a, &b;
  const OptionalTensor& c;
  const Scalar &alpha, &beta;
  std::optional<ScalarType> out_dtype;
  OptionalName precision, kernel;
  std::optional<int64_t> split_k;
  const Fusion* fusion = nullptr;  // whose first segments are a and b
  const Tensor *offsets = nullptr, *rows_of_a = nullptr;
  const Scaled* scaled = nullptr;  // for 8-bit operands
  const Tensor* bound = nullptr;   // one int32, as core/bound.h has it
  Bounded bounded = Bounded::no;

  bool has_c() const { return c && c->defined(); }
  bool reads_c() const { return has_c() && !vanishes(beta); }
  bool reads_factors() const { return !vanishes(alpha); }
  // Whether it is 0 in the dtype of the sums.
  bool vanishes(const Scalar& factor) const {
    return (a.scalar_type() == at::kDouble ? factor.toDouble() : float(factor.toDouble())) == 0;
  }
  ScalarType result_dtype() const { return out_dtype.value_or(a.scalar_type()); }
};

std::optional<DType> dtype_of(ScalarType type);

std::string spell(ScalarType type);

Precision precision_named(std::string_view name);

// That of a meta tensor tells its alignment.
uintptr_t address_of(const Tensor& tensor);

Strided strided(const Tensor& tensor);

bool must_equal(const c10::SymInt& left, const c10::SymInt& right);

// False if a symbolic size cannot tell.
bool is_one(const c10::SymInt& size);

bool expands_to(c10::SymIntArrayRef sizes, c10::SymIntArrayRef shape);

// That it is dense, and on a's device. Errors start with `op`.
void check_placed(const char* op, const char* name, const Tensor& tensor, const Tensor& a);

// Checks the arguments. Sizes may be symbolic.
c10::SymDimVector result_shape(const Arguments& arguments);

// Checks only the shapes, of a product with no groups.
c10::SymDimVector dense_shape(const Arguments& arguments);

// Checks all about `out` that needs no addresses.
void check_out(const Arguments& arguments, const Tensor& out);

void check_no_overlap(const Arguments& arguments, const Tensor& out);

// The problem of checked arguments. With alpha = 0 it has no K, and with beta = 0 no c.
Problem problem_of(const Arguments& arguments, const Request& request, const Tensor& result);

// The same for a new, contiguous result, whose rows an epilogue may want padded.
Problem problem_of(const Arguments& arguments, const Request& request, at::IntArrayRef shape);

Request request_of(const Arguments& arguments, const Menu& menu);

}  // namespace cutlass_ops
