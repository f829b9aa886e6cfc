#include "binding/call/arguments.h"

#include <array>
#include <cmath>

#include "binding/call/fusion.h"
#include "binding/call/groups.h"
#include "binding/call/scales.h"
#include "core/overlap.h"

namespace cutlass_ops {

std::optional<DType> dtype_of(ScalarType type) {
  static const auto by_type = [] {
    std::array<std::optional<DType>, c10::NumScalarTypes> found;
    for (const DTypeTraits& own : kDTypes) {
      found[size_t(c10::getStringToDtypeMap().at(own.name))] = own.dtype;
    }
    return found;
  }();
  return by_type[size_t(type)];
}

std::string spell(ScalarType type) {
  return "torch." + std::string(c10::getDtypeNames(type).first);
}

bool must_equal(const c10::SymInt& left, const c10::SymInt& right) {
  return left.sym_eq(right).expect_true(__FILE__, __LINE__);
}

bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

bool expands_to(c10::SymIntArrayRef sizes, c10::SymIntArrayRef shape) {
  return sizes.size() <= shape.size() && std::equal(sizes.rbegin(), sizes.rend(), shape.rbegin(),
                                                    [](const auto& own, const auto& to) {
                                                      return is_one(own) || must_equal(own, to);
                                                    });
}

void check_placed(const char* op, const char* name, const Tensor& tensor, const Tensor& a) {
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), op, name,
              " must be a dense tensor, not ", tensor.is_nested() ? "nested " : "",
              tensor.layout());
  TORCH_CHECK(tensor.device() == a.device(), op, "a is on ", a.device(), " but ", name, " is on ",
              tensor.device());
}

Precision precision_named(std::string_view name) {
  for (const Precision precision : {Precision::ieee, Precision::tf32, Precision::tf32x3}) {
    if (name == name_of(precision)) return precision;
  }
  TORCH_CHECK(false, "gemm: precision must be 'ieee', 'tf32' or 'tf32x3', not '", name, "'");
}

uintptr_t address_of(const Tensor& tensor) {
  return tensor.is_meta() ? tensor.storage_offset() * tensor.element_size()
                          : reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
}

Strided strided(const Tensor& tensor) {
  return {tensor.sizes().data(), tensor.strides().data(), int(tensor.dim()), address_of(tensor),
          *dtype_of(tensor.scalar_type())};
}

namespace {

void check_tensor(const char* name, const Tensor& tensor, const Tensor& a,
                  bool is_sum_of_int8 = false) {
  check_placed("gemm: ", name, tensor, a);
  const std::optional<DType> dtype = dtype_of(tensor.scalar_type());
  TORCH_CHECK(dtype && (suits_gemm(*dtype) || is_sum_of_int8), "gemm: ", name,
              " must be float16, bfloat16, float32 or float64, not ", spell(tensor.scalar_type()));
}

void check_types(const Arguments& arguments) {
  const Tensor &a = arguments.a, &b = arguments.b;
  check_tensor("a", a, a);
  check_tensor("b", b, a);
  const ScalarType input = a.scalar_type(), output = arguments.result_dtype();
  TORCH_CHECK(b.scalar_type() == input, "gemm: a is ", spell(input), " but b is ",
              spell(b.scalar_type()));
  TORCH_CHECK(output == input || (output == at::kFloat && a.element_size() == 2),
              "gemm: the result of ", spell(input), " inputs cannot be ", spell(output),
              "; only 16-bit inputs can have another dtype, torch.float32");
  if (arguments.has_c()) {
    const char* name = arguments.offsets ? "bias" : "c";
    check_tensor(name, *arguments.c, a);
    const ScalarType added = arguments.c->scalar_type();
    TORCH_CHECK(added == input || added == output, "gemm: ", name, " is ", spell(added),
                " but a and b are ", spell(input), " and the result is ", spell(output));
  }
}

// As in torch, a factor may be infinite, but may not become so when it is narrowed.
void check_factor(const char* name, const Scalar& factor, ScalarType dtype) {
  if (factor.isSymbolic() || dtype == at::kDouble) return;
  const double value = factor.toDouble();
  TORCH_CHECK(!std::isfinite(value) || std::abs(value) <= std::numeric_limits<float>::max(),
              "gemm: ", name, " is ", value, ", which cannot be converted without overflow to ",
              "float32, the dtype of the sums of ", spell(dtype), " inputs");
}

void check_options(const Arguments& arguments) {
  TORCH_CHECK(!arguments.alpha.isComplex() && !arguments.beta.isComplex(),
              "gemm: alpha and beta must be real, not complex");
  check_factor("alpha", arguments.alpha, arguments.a.scalar_type());
  if (arguments.has_c()) check_factor("beta", arguments.beta, arguments.a.scalar_type());
  TORCH_CHECK(arguments.split_k.value_or(1) >= 1, "gemm: split_k must be 1 or more, not ",
              *arguments.split_k);
  if (arguments.precision) {
    precision_named(*arguments.precision);
    TORCH_CHECK(arguments.a.scalar_type() == at::kFloat,
                "gemm: precision applies to torch.float32 inputs, not ",
                spell(arguments.a.scalar_type()));
  }
}

bool is_same_view(const Tensor& first, const Tensor& second) {
  if (first.const_data_ptr() != second.const_data_ptr() || first.dtype() != second.dtype() ||
      first.numel() != second.numel()) {
    return false;
  }
  for (int64_t dim = -first.dim(); dim < 0; ++dim) {
    if (first.size(dim) > 1 && first.stride(dim) != second.stride(dim)) return false;
  }
  return true;
}

}  // namespace

c10::SymDimVector result_shape(const Arguments& arguments) {
  if (!arguments.scaled) check_types(arguments);
  check_options(arguments);
  if (const Tensor* bound = arguments.bound) {
    check_placed("gemm: ", "the bound", *bound, arguments.a);
    TORCH_CHECK(bound->scalar_type() == at::kInt && bound->numel() == 1 && arguments.a.dim() == 2 &&
                    arguments.b.dim() == 2 && !arguments.offsets,
                "gemm: a bound is one int32, for a product of two matrices");
  }
  if (arguments.scaled) return scaled_shape(arguments);
  if (arguments.fusion) return fused_shape(arguments);
  return arguments.offsets ? grouped_shape(arguments) : dense_shape(arguments);
}

c10::SymDimVector dense_shape(const Arguments& arguments) {
  const auto a = arguments.a.sym_sizes(), b = arguments.b.sym_sizes();
  TORCH_CHECK(a.size() >= 2 && b.size() >= 2,
              "gemm: a and b need at least 2 dimensions, but their shapes are ", a, " and ", b);
  TORCH_CHECK(must_equal(a.back(), b.end()[-2]), "gemm: shapes ", a, " and ", b,
              " cannot be multiplied: K is ", a.back(), " in a and ", b.end()[-2], " in b");

  c10::SymDimVector shape(std::max(a.size(), b.size()), 1);
  std::copy_backward(a.begin(), a.end(), shape.end());
  shape.back() = b.back();
  for (int64_t from_end = 3; from_end <= int64_t(b.size()); ++from_end) {
    c10::SymInt& size = shape.end()[-from_end];
    const c10::SymInt& other = b.end()[-from_end];
    if (is_one(size)) size = other;
    TORCH_CHECK(is_one(other) || must_equal(size, other), "gemm: the batch dimensions of shapes ",
                a, " and ", b, " do not broadcast");
  }
  TORCH_CHECK(!arguments.has_c() || expands_to(arguments.c->sym_sizes(), shape),
              "gemm: c of shape ", arguments.c->sym_sizes(),
              " does not broadcast to the result's shape ", c10::SymIntArrayRef(shape));
  for (const c10::SymInt* extent : {&a.end()[-2], &a.back(), &b.back()}) {
    TORCH_CHECK(extent->maybe_as_int().value_or(0) <= kMaxExtent,
                "gemm: M, N and K may be at most ", kMaxExtent, " (int32), but the shapes are ", a,
                " and ", b);
  }
  // Broadcast operands can ask for more than an int64 counts.
  double bytes = c10::elementSize(arguments.result_dtype());
  for (const c10::SymInt& size : shape) bytes *= size.maybe_as_int().value_or(1);
  TORCH_CHECK(bytes < 0x1p63, "gemm: no memory could hold a result of shape ",
              c10::SymIntArrayRef(shape));
  return shape;
}

void check_out(const Arguments& arguments, const Tensor& out) {
  const c10::SymDimVector shape = result_shape(arguments);
  check_tensor("out", out, arguments.a, arguments.a.scalar_type() == at::kChar);
  TORCH_CHECK(out.scalar_type() == arguments.result_dtype(), "gemm: out is ",
              spell(out.scalar_type()), " but out_dtype is ", spell(arguments.result_dtype()));
  const auto sizes = out.sym_sizes();
  TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), must_equal),
              "gemm: out has shape ", sizes, " but the result has shape ",
              c10::SymIntArrayRef(shape));
}

void check_no_overlap(const Arguments& arguments, const Tensor& out) {
  const Strided written = strided(out);
  TORCH_CHECK(!may_overlap_itself(written),
              "gemm: elements of out overlap each other: its shape is ", out.sizes(),
              " and its strides are ", out.strides());
  TORCH_CHECK(!may_overlap(written, strided(arguments.a)), "gemm: out overlaps a");
  TORCH_CHECK(!may_overlap(written, strided(arguments.b)), "gemm: out overlaps b");
  TORCH_CHECK(!arguments.reads_c() || is_same_view(*arguments.c, out) ||
                  !may_overlap(written, strided(*arguments.c)),
              "gemm: out overlaps c without being c");
}

}  // namespace cutlass_ops
