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

std::optional<ScalarType> if_other_than(const Tensor& a, std::optional<ScalarType> dtype) {
  return dtype == a.scalar_type() ? std::nullopt : dtype;
}

Tensors transposed(at::TensorList matrices) {
  Tensors columns;
  for (const Tensor& matrix : matrices) columns.push_back(matrix.t());
  return columns;
}

bool is_gate(at::TensorList parts) { return parts.size() == 2; }

}  // namespace

Tensor plain_product(const Tensor& a, const Tensor& b, std::optional<ScalarType> dtype) {
  return gemm_op().call(a, b, {}, 1, 1, if_other_than(a, dtype), {}, {}, {}, {});
}

Tensor activate(at::TensorList preactivations, const Options& options) {
  const char* name = is_gate(preactivations) ? "gate" : "activate";
  return apply_reference(epilogue_named(name, options.activation), preactivations, {}, {})[0];
}

Tensor DenseWeight::forward(const Operand& x, const Tensor& added, const Options& options) const {
  if (matrices.size() > 1)
    return fuse(x.rows, transposed(matrices), added, "linear", {}, {}, false, {})[0];
  return gemm_op().call(x.rows, matrices[0].t(), if_defined(added), 1, 1,
                        if_other_than(x.rows, options.dtype), {}, options.kernel, options.split_k,
                        {});
}

Tensor DenseWeight::dgrad(at::ArrayRef<Operand> grads, const Options&) const {
  if (grads.size() == 1) return plain_product(grads[0].rows, matrices[0]);
  Tensors parts;
  for (const Operand& own : grads) parts.push_back(own.rows);
  return fuse(parts, matrices, {}, "linear", {}, {}, false, {})[0];
}

Tensor DenseWeight::wgrad(const Operand& grad, const Operand& x, const Destination& to) {
  if (to.grad.defined()) {
    add_product_op().call(to.grad, grad.columns.t(), x.columns, {});
    return {};
  }
  // Autograd converts it to any other dtype.
  const bool is_wide = to.dtype == at::kFloat && x.columns.element_size() == 2;
  return plain_product(grad.columns.t(), x.columns, is_wide ? to.dtype : x.columns.scalar_type());
}

Activated DenseWeight::activated(const Operand& x, at::TensorList biases, const Options& options,
                                 bool saves, Uses uses) const {
  if (is_gate(matrices) && (biases[0].defined() || biases[1].defined())) {
    Activated found = activated_in_steps(x.rows, biases, options);
    return {found.hidden, saves ? found.preactivations : Tensors()};
  }
  const bool stores = saves && (is_gate(matrices) || options.activation != "relu");
  const Tensors outputs =
      fuse(x.rows, transposed(matrices), biases[0], is_gate(matrices) ? "gate" : "activate", {},
           options.activation, stores, options.kernel, options.split_k);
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
