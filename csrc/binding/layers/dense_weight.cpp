#include "binding/call/fusion.h"
#include "binding/layers/weight.h"
#include "binding/ops/ops.h"
#include "binding/ops/references.h"

namespace cutlass_ops::layers {
namespace {

Tensors fuse(at::TensorList a, at::TensorList b, const Tensor& bias, const char* epilogue,
             at::TensorList inputs, OptionalName activation, bool saves, OptionalName kernel,
             std::optional<int64_t> split_k = {}) {
  return product_op().call(a, b, if_defined(bias), epilogue, inputs, activation, saves, kernel,
                           split_k, {}, {}, false, {});
}

bool is_gate(at::TensorList parts) { return parts.size() == 2; }

}  // namespace

Tensor plain_product(const Tensor& a, const Tensor& b) {
  return gemm_op().call(a, b, {}, 1, 1, {}, {}, {}, {}, {});
}

Tensor activate(at::TensorList preactivations, const Options& options) {
  const char* name = is_gate(preactivations) ? "gate" : "activate";
  return apply_reference(epilogue_named(name, options.activation), preactivations, {}, {})[0];
}

Tensor DenseWeight::forward(const Operand& x, const Tensor& bias, const Options& options) const {
  return gemm_op().call(x.rows, matrices[0].t(), if_defined(bias), 1, 1, {}, {}, options.kernel,
                        options.split_k, {});
}

Tensor DenseWeight::dgrad(at::ArrayRef<Operand> grads, const Options&) const {
  if (grads.size() == 1) return plain_product(grads[0].rows, matrices[0]);
  return fuse({grads[0].rows, grads[1].rows}, matrices, {}, "linear", {}, {}, false, {})[0];
}

Tensor DenseWeight::wgrad(const Operand& grad, const Operand& x, ScalarType) {
  return plain_product(grad.columns.t(), x.columns);
}

Activated DenseWeight::activated(const Operand& x, at::TensorList biases, const Options& options,
                                 bool saves, Uses uses) const {
  if (is_gate(matrices) && (biases[0].defined() || biases[1].defined())) {
    Activated found = activated_in_steps(x.rows, biases, options);
    return {found.hidden, saves ? found.preactivations : Tensors()};
  }
  Tensors columns;
  for (const Tensor& matrix : matrices) columns.push_back(matrix.t());
  const bool stores = saves && (is_gate(matrices) || options.activation != "relu");
  const Tensors outputs = fuse(x.rows, columns, biases[0], is_gate(matrices) ? "gate" : "activate",
                               {}, options.activation, stores, options.kernel, options.split_k);
  return {read_input(outputs[0], uses),
          Tensors(outputs.begin() + (stores || !saves), outputs.end())};
}

std::vector<Operand> DenseWeight::dactivated(const Operand& grad, at::TensorList preactivations,
                                             const Options& options, Uses uses) const {
  std::vector<Operand> found;
  for (const Tensor& own :
       fuse(grad.rows, matrices, {}, is_gate(preactivations) ? "dgate" : "dactivate",
            preactivations, options.activation, false, options.backward_kernel)) {
    found.push_back(read_gradient(own, uses));
  }
  return found;
}

Activated DenseWeight::activated_in_steps(const Tensor& x, at::TensorList biases,
                                          const Options& options) const {
  Tensors preactivations;
  for (size_t i = 0; i < matrices.size(); ++i) {
    preactivations.push_back(DenseWeight{matrices[i]}.forward({x}, biases[i], options));
  }
  return {read_input(activate(preactivations, options), {}), preactivations};
}

}  // namespace cutlass_ops::layers
