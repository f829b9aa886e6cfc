// The hidden values of a gate, and the gradients of its preactivations, exist only in FP8.
#include "binding/layers/weight.h"
#include "binding/ops/ops.h"

namespace cutlass_ops::layers {
namespace {

constexpr const char *kStrips = "1x128", *kSquares = "128x128";

// As the op _in_blocks: the source, what a gate makes of two, or their two gradients from a third.
std::vector<Operand> quantized(at::TensorList sources, OptionalName activation, Uses uses,
                               const char* of_rows, const char* of_columns) {
  static const auto op =
      op_named<Tensors(at::TensorList, OptionalName, OptionalName, OptionalName)>(
          "cutlass_ops::_in_blocks");
  std::vector<Operand> operands(std::max<size_t>(1, sources.size() - 1));
  if (!uses.by_rows && !uses.by_columns) return operands;
  const Tensors found =
      op.call(sources, activation, uses.by_rows ? OptionalName(of_rows) : std::nullopt,
              uses.by_columns ? OptionalName(of_columns) : std::nullopt);
  auto next = found.begin();
  for (Operand& own : operands) {
    if (uses.by_rows) own.rows = *next++, own.row_scales = *next++;
    if (uses.by_columns) own.columns = *next++, own.column_scales = *next++;
  }
  return operands;
}

// a @ b.T + c
Tensor scaled_product(const Tensor& a, const Tensor& a_scales, const Tensor& b,
                      const Tensor& b_scales, const Tensor& c, const Options& options) {
  static const auto op =
      op_named<Tensor(const Tensor&, const Tensor&, const OptionalTensor&, const OptionalTensor&,
                      const OptionalTensor&, ScalarType, bool, OptionalName,
                      std::optional<int64_t>)>("cutlass_ops::_scaled_gemm");
  return op.call(a, b.t(), a_scales, b_scales.t(), if_defined(c), options.dtype, false,
                 options.kernel, options.split_k);
}

}  // namespace

Operand Fp8Weight::read_input(const Tensor& x, Uses uses) {
  return quantized(x, {}, uses, kStrips, kSquares)[0];
}

Operand Fp8Weight::read_gradient(const Tensor& grad, Uses uses) {
  TORCH_CHECK(!at::GradMode::is_enabled(),
              "fp8=True has no second derivative, and so takes no create_graph=True");
  return quantized(grad, {}, uses, kStrips, kStrips)[0];
}

Tensor Fp8Weight::forward(const Operand& x, const Tensor& bias, const Options& options) const {
  const Operand weight = quantized(matrices[0], {}, {true, false}, kSquares, kSquares)[0];
  return scaled_product(x.rows, x.row_scales, weight.rows, weight.row_scales, bias, options);
}

// A second read of the weight costs less than keeping its transpose until now.
Tensor Fp8Weight::dgrad(at::ArrayRef<Operand> grads, const Options& options) const {
  Tensor sum;
  for (size_t i = 0; i < grads.size(); ++i) {
    const Operand weight = quantized(matrices[i], {}, {false, true}, kSquares, kSquares)[0];
    sum = scaled_product(grads[i].rows, grads[i].row_scales, weight.columns, weight.column_scales,
                         sum, options);
  }
  return sum;
}

Tensor Fp8Weight::wgrad(const Operand& grad, const Operand& x, const Destination& to) {
  return scaled_product(grad.columns, grad.column_scales, x.columns, x.column_scales, {},
                        {to.dtype});
}

Activated Fp8Weight::activated(const Operand& x, at::TensorList, const Options& options, bool saves,
                               Uses uses) const {
  Tensors preactivations;
  for (const Tensor& matrix : matrices)
    preactivations.push_back(Fp8Weight{matrix}.forward(x, {}, options));
  const Operand hidden = quantized(preactivations, options.activation, uses, kStrips, kSquares)[0];
  return {hidden, saves ? preactivations : Tensors()};
}

std::vector<Operand> Fp8Weight::dactivated(const Operand& grad, at::TensorList preactivations,
                                           const Options& options, Uses uses) const {
  const Tensor of_hidden = dgrad(grad, {options.dtype, {}, options.backward_kernel});
  return quantized({preactivations[0], preactivations[1], of_hidden}, options.activation, uses,
                   kStrips, kStrips);
}

}  // namespace cutlass_ops::layers
