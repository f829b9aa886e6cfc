#include "binding/call/scales.h"

#include "binding/call/groups.h"

namespace cutlass_ops {
namespace {

constexpr const char* kOp = "scaled_gemm: ";

void check_operand(const char* name, const Tensor& operand, const Tensor& a, bool has_groups) {
  check_placed(kOp, name, operand, a);
  const std::optional<DType> dtype = dtype_of(operand.scalar_type());
  TORCH_CHECK(dtype && size_of(*dtype) == 1, kOp, name,
              " must be float8_e4m3fn, float8_e5m2 or int8, not ", spell(operand.scalar_type()),
              "; quantize() makes these");
  TORCH_CHECK(operand.dim() == 2 || has_groups, kOp, name, " must be a matrix, but has shape ",
              operand.sym_sizes());
}

// Symbolic sizes are checked when the call runs.
void check_scale(const char* name, const Tensor& scale, const Tensor& operand, const Tensor& a) {
  check_placed(kOp, name, scale, a);
  TORCH_CHECK(scale.scalar_type() == at::kFloat, kOp, name, " must be torch.float32, not ",
              spell(scale.scalar_type()));
  if (scale.sym_numel().maybe_as_int() == 1) return;
  const auto suits = [&](int dim) {
    const auto size = scale.sym_size(dim).maybe_as_int();
    const auto extent = operand.sym_size(dim).maybe_as_int();
    return !size || !extent || size == 1 || size == extent ||
           (dim >= -2 && size == ceil_div(*extent, kScaleBlock));
  };
  TORCH_CHECK(operand.dim() == 2 || (scale.dim() == 3 && suits(-3)), kOp, name, " of shape ",
              scale.sym_sizes(), " must have one value, or a matrix for each group of ",
              operand.sym_sizes(), " or one for all");
  TORCH_CHECK(scale.dim() == operand.dim() && suits(-2) && suits(-1), kOp, name, " of shape ",
              scale.sym_sizes(), " does not suit an operand of shape ", operand.sym_sizes(),
              ": it must have one value, or two dimensions that are each 1, the operand's extent, "
              "or that over 128 rounded up");
}

Tensor spread(const Tensor& scale, int dim, Scaling::Span span, int64_t extent) {
  if (span == Scaling::block)
    return scale.repeat_interleave(kScaleBlock, dim).slice(dim, 0, extent);
  return span == Scaling::all ? scale.slice(dim, 0, 1) : scale;
}

}  // namespace

c10::SymDimVector scaled_shape(const Arguments& arguments) {
  const Tensor &a = arguments.a, &b = arguments.b;
  const auto& [a_scale, b_scale, fast_sums, marked] = *arguments.scaled;
  check_operand("a", a, a, false);
  check_operand("b", b, a, arguments.offsets);
  const c10::SymDimVector shape =
      arguments.offsets ? grouped_shape(arguments) : dense_shape(arguments);
  TORCH_CHECK(a.is_floating_point() == b.is_floating_point(), kOp, "a is ", spell(a.scalar_type()),
              " but b is ", spell(b.scalar_type()));
  TORCH_CHECK((a_scale && b_scale) || !(a_scale || b_scale || a.is_floating_point()), kOp,
              a_scale ? "b_scale" : "a_scale",
              " is None; only int8 may have no scales, on both sides");
  if (a_scale) check_scale("a_scale", *a_scale, a, a), check_scale("b_scale", *b_scale, b, a);
  const ScalarType result = arguments.result_dtype();
  TORCH_CHECK(result == at::kBFloat16 || result == at::kHalf || result == at::kFloat ||
                  (result == at::kInt && !a_scale),
              kOp, "out_dtype must be bfloat16, float16 or float32, or int32 with no scales, not ",
              spell(result));
  if (arguments.has_c()) {
    check_placed(kOp, "c", *arguments.c, a);
    TORCH_CHECK(arguments.c->scalar_type() == result, kOp, "c is ",
                spell(arguments.c->scalar_type()), " but the result is ", spell(result));
  }
  TORCH_CHECK(arguments.alpha.equal(1) && arguments.beta.equal(1) && !arguments.precision &&
                  !arguments.fusion,
              kOp, "8-bit operands take no alpha, beta, precision or activation");
  return shape;
}

ScaleMatrix ScaleMatrix::of_a(const Arguments& arguments) {
  return {arguments.scaled->a, arguments.a, -2, false};
}

ScaleMatrix ScaleMatrix::of_b(const Arguments& arguments) {
  return {arguments.scaled->b, arguments.b, -1, arguments.scaled->marked && arguments.b.dim() == 2};
}

ScaleMatrix::ScaleMatrix(const OptionalTensor& scale, const Tensor& operand, int outer_dim,
                         bool marked)
    : scale_(scale),
      outer_dim_(outer_dim),
      k_dim_(-3 - outer_dim),
      outer_(operand.size(outer_dim)),
      k_(operand.size(k_dim_)) {
  if (!scale || scale->numel() <= 1) return;
  const auto span = [&](int dim) {
    if (scale->size(dim) == 1 || scale->stride(dim) == 0) return Scaling::all;
    return scale->size(dim) == operand.size(dim) ? Scaling::one : Scaling::block;
  };
  scaling_ = {span(outer_dim), span(k_dim_)};
  scaling_.marked = marked && scaling_.outer == Scaling::one;
}

Scales ScaleMatrix::in_memory() const {
  if (!scale_) return {};
  return {scale_->const_data_ptr<float>(),
          scaling_.outer == Scaling::all ? 0 : scale_->stride(outer_dim_),
          scaling_.k == Scaling::all ? 0 : scale_->stride(k_dim_),
          scaling_.outer == Scaling::block ? __builtin_ctz(kScaleBlock) : 0,
          scale_->dim() == 3 && scale_->size(0) > 1 ? scale_->stride(0) : 0,
          scaling_.marked};
}

Tensor ScaleMatrix::by_rows() const {
  if (scale_->numel() == 1) return scale_->view({1, 1});
  return spread(outer_dim_ == -1 ? scale_->mT() : *scale_, -2, scaling_.outer, outer_);
}

Tensor ScaleMatrix::by_values() const { return spread(by_rows(), -1, scaling_.k, k_); }

}  // namespace cutlass_ops
