// Without adapters, the hidden values of a gate and the gradients of its preactivations exist only
// in FP8.
#include "binding/layers/weight.h"
#include "binding/ops/ops.h"

namespace cutlass_ops::layers {
namespace {

constexpr const char *kStrips = "1x128", *kSquares = "128x128", *kMarked = "marked";

// As the op _in_blocks. Either scaling may be null.
Operand in_blocks(at::TensorList sources, OptionalName activation, const char* of_rows,
                  const char* of_columns) {
  static const auto op = op_named<Tensors(
      at::TensorList, OptionalName, OptionalName, OptionalName, const OptionalTensor&,
      const OptionalTensor&, const OptionalTensor&, double)>("cutlass_ops::_in_blocks");
  Operand operand;
  if (!of_rows && !of_columns) return operand;
  const auto named = [](const char* own) { return own ? OptionalName(own) : std::nullopt; };
  const Tensors found =
      op.call(sources, activation, named(of_rows), named(of_columns), {}, {}, {}, 0);
  if (of_rows) operand.rows = found[0], operand.row_scales = found[1];
  if (of_columns) operand.columns = found.end()[-2], operand.column_scales = found.back();
  return operand;
}

Operand quantized(at::TensorList sources, OptionalName activation, Uses uses) {
  return in_blocks(sources, activation, uses.by_rows ? kStrips : nullptr,
                   uses.by_columns ? kMarked : nullptr);
}

// The gate of two halves, or with the gradient of that theirs, not quantized.
Tensor through_gate(const Tensor& halves, const Tensor& grad, const Options& options) {
  static const auto op =
      op_named<Tensor(const Tensor&, const OptionalTensor&, std::string_view, std::string_view,
                      at::ArrayRef<double>)>("cutlass_ops::_gate");
  return op.call(halves, if_defined(grad), *options.activation, "halves", {});
}

// Up starts a new block.
Tensors halves_of(const Tensor& preactivations, const c10::SymInt& hidden) {
  return {preactivations.narrow_symint(1, 0, hidden),
          preactivations.narrow_symint(1, preactivations.sym_size(1) - hidden, hidden)};
}

// a @ b.T + c
Tensor scaled_product(const Tensor& a, const Tensor& a_scales, const Tensor& b,
                      const Tensor& b_scales, const Tensor& c, const Options& options,
                      bool marked = false) {
  static const auto op =
      op_named<Tensor(const Tensor&, const Tensor&, const OptionalTensor&, const OptionalTensor&,
                      const OptionalTensor&, ScalarType, bool, OptionalName, std::optional<int64_t>,
                      const OptionalTensor&, bool)>("cutlass_ops::_scaled_gemm");
  return op.call(a, b.t(), a_scales, b_scales.t(), if_defined(c), options.dtype, false,
                 options.kernel, options.split_k, {}, marked);
}

// The 8-bit kernels take no low-rank term, so it becomes their c.
Tensor with_addend(const Tensor& added, const Addend& addend, ScalarType dtype) {
  if (!addend.left.defined()) return addend.whole.defined() ? addend.whole.to(dtype) : added;
  return gemm_op().call(addend.left, addend.right,
                        if_defined(addend.whole.defined() ? addend.whole : added), 1, 1, dtype, {},
                        {}, {}, {});
}

}  // namespace

Operand Fp8Weight::read_input(const Tensor& x, Uses uses) {
  Operand operand = quantized(x, {}, {uses.by_rows, uses.by_columns && !uses.by_adapters});
  if (uses.by_adapters) operand.columns = x;
  return operand;
}

Operand Fp8Weight::read_gradient(const Tensor& grad, Uses uses) {
  TORCH_CHECK(!at::GradMode::is_enabled(),
              "fp8=True has no second derivative, and so takes no create_graph=True");
  return read_input(grad, uses);
}

std::vector<Operand> Fp8Weight::parts_of(const Operand& grad) const {
  std::vector<Operand> parts;
  c10::SymInt first = 0;
  for (const c10::SymInt& width : widths_of(matrices)) {
    Operand& own = parts.emplace_back();
    const bool is_quantized = grad.column_scales.defined();
    if (grad.columns.defined())
      own.columns = grad.columns.narrow_symint(!is_quantized, first, width);
    if (is_quantized) own.column_scales = grad.column_scales.narrow_symint(0, first, width);
    first += (width + kScaleBlock - 1) / kScaleBlock * kScaleBlock;
  }
  parts[0].rows = grad.rows, parts[0].row_scales = grad.row_scales;
  return parts;
}

Tensor Fp8Weight::forward(const Operand& x, const Tensor& added, const Options& options) const {
  const Operand weight = in_blocks(matrices, {}, kSquares, nullptr);
  return scaled_product(x.rows, x.row_scales, weight.rows, weight.row_scales,
                        with_addend(added, x.addend, options.dtype), options);
}

// A second read of the weight costs less than keeping its transpose until now.
Tensor Fp8Weight::dgrad(at::ArrayRef<Operand> grads, const Options& options) const {
  const Operand &grad = grads[0], weight = in_blocks(matrices, {}, nullptr, kSquares);
  return scaled_product(grad.rows, grad.row_scales, weight.columns, weight.column_scales,
                        with_addend({}, grad.addend, options.dtype), options);
}

Tensor Fp8Weight::wgrad(const Operand& grad, const Operand& x, const Destination& to) {
  const auto narrowed = [](const Operand& own) {
    return own.column_scales.defined() ? own : quantized(own.columns, {}, {false, true});
  };
  const Operand a = narrowed(grad), b = narrowed(x);
  return scaled_product(a.columns, a.column_scales, b.columns, b.column_scales, {}, {to.dtype},
                        true);
}

// It saves the preactivations as one tensor.
Activated Fp8Weight::activated(const Operand& x, at::TensorList, const Options& options, bool saves,
                               Uses uses) const {
  const Tensor both = forward(x, {}, options);
  const Operand hidden = uses.by_adapters ? read_input(through_gate(both, {}, options), uses)
                                          : quantized(halves_of(both, matrices[0].sym_size(0)),
                                                      options.activation, uses);
  return {hidden, saves ? Tensors{both} : Tensors()};
}

std::vector<Operand> Fp8Weight::dactivated(const Operand& grad, at::TensorList preactivations,
                                           const Options& options, Uses uses) const {
  const Tensor of_hidden = dgrad(grad, {options.dtype, {}, options.backward_kernel});
  Tensors sources = halves_of(preactivations[0], of_hidden.sym_size(1));
  sources.push_back(of_hidden);
  const Operand both = uses.by_adapters
                           ? read_input(through_gate(preactivations[0], of_hidden, options), uses)
                           : quantized(sources, options.activation, uses);
  // Gate and up have the shape of this weight's transpose.
  const Tensor like = matrices[0].t();
  return Fp8Weight{{like, like}}.parts_of(both);
}

}  // namespace cutlass_ops::layers
