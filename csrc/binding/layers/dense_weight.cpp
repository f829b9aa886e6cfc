#include "binding/call/fusion.h"
#include "binding/layers/weight.h"
#include "binding/ops/ops.h"
#include "binding/ops/references.h"

namespace cutlass_ops::layers {
namespace {

Tensors fuse(at::TensorList a, at::TensorList b, const Addend& addend, const Tensor& bias,
             const char* epilogue, at::TensorList inputs = {}, OptionalName activation = {},
             bool saves = false, OptionalName kernel = {}, std::optional<int64_t> split_k = {},
             std::optional<ScalarType> dtype = {}) {
  return product_op().call(a, b, if_defined(bias), epilogue, inputs, activation, saves, kernel,
                           split_k, {}, {}, false, {}, dtype, if_defined(addend.left),
                           if_defined(addend.right));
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

std::vector<c10::SymInt> widths_of(at::TensorList matrices) {
  std::vector<c10::SymInt> widths;
  for (const Tensor& own : matrices) widths.push_back(own.sym_size(0));
  return widths;
}

Tensor plain_product(const Tensor& a, const Tensor& b, std::optional<ScalarType> dtype) {
  return gemm_op().call(a, b, {}, 1, 1, if_other_than(a, dtype), {}, {}, {}, {});
}

Tensor activate(at::TensorList preactivations, const Options& options) {
  const char* name = is_gate(preactivations) ? "gate" : "activate";
  return apply_reference(epilogue_named(name, options.activation), preactivations, {}, {})[0];
}

std::vector<Operand> DenseWeight::parts_of(const Operand& grad) const {
  std::vector<Operand> parts;
  for (const Tensor& own : grad.rows.split_with_sizes_symint(widths_of(matrices), 1))
    parts.push_back({own, own});
  return parts;
}

Tensor DenseWeight::forward(const Operand& x, const Tensor& added, const Options& options) const {
  const auto dtype = if_other_than(x.rows, options.dtype);
  if (matrices.size() > 1 || !x.addend.empty()) {
    return fuse(x.rows, transposed(matrices), x.addend, added, "linear", {}, {}, false,
                options.kernel, options.split_k, dtype)[0];
  }
  return gemm_op().call(x.rows, matrices[0].t(), if_defined(added), 1, 1, dtype, {}, options.kernel,
                        options.split_k, {});
}

Tensor DenseWeight::dgrad(at::ArrayRef<Operand> grads, const Options&) const {
  const Addend& addend = grads[0].addend;
  if (grads.size() == 1 && !addend.left.defined()) {
    return gemm_op().call(grads[0].rows, matrices[0], if_defined(addend.whole), 1, 1, {}, {}, {},
                          {}, {});
  }
  Tensors parts;
  for (const Operand& own : grads) parts.push_back(own.rows);
  return fuse(parts, matrices, addend, addend.whole, "linear")[0];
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
    Activated found = activated_in_steps(x, biases, options);
    return {found.hidden, saves ? found.preactivations : Tensors()};
  }
  const bool stores = saves && (is_gate(matrices) || options.activation != "relu");
  const Tensors outputs = fuse(x.rows, transposed(matrices), x.addend, biases[0],
                               is_gate(matrices) ? "gate" : "activate", {}, options.activation,
                               stores, options.kernel, options.split_k);
  return {read_input(outputs[0], uses),
          Tensors(outputs.begin() + (stores || !saves), outputs.end())};
}

std::vector<Operand> DenseWeight::dactivated(const Operand& grad, at::TensorList preactivations,
                                             const Options& options, Uses uses) const {
  Tensors inputs = preactivations.vec();
  const char* name = is_gate(preactivations) ? "dgate" : "dactivate";
  if (grad.addend.whole.defined()) {
    inputs.push_back(grad.addend.whole);
    name = is_gate(preactivations) ? "add_dgate" : "add_dactivate";
  }
  std::vector<Operand> found;
  for (const Tensor& own : fuse(grad.rows, matrices, grad.addend, {}, name, inputs,
                                options.activation, false, options.backward_kernel)) {
    found.push_back(read_gradient(own, uses));
  }
  return found;
}

Activated DenseWeight::activated_in_steps(const Operand& x, at::TensorList biases,
                                          const Options& options) const {
  Tensors preactivations;
  for (size_t i = 0; i < matrices.size(); ++i) {
    Operand own = x;
    if (!x.addend.empty()) own.addend.right = x.addend.right.chunk(matrices.size(), 1)[i];
    preactivations.push_back(DenseWeight{matrices[i]}.forward(own, biases[i], options));
  }
  return {read_input(activate(preactivations, options), {}), preactivations};
}

}  // namespace cutlass_ops::layers
