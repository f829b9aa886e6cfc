// A layer's weight, which knows its three products: forward, dgrad and wgrad. Each kind of weight
// has the same members, so a layer is written once.
#pragma once

#include <variant>

#include "binding/call/arguments.h"
#include "binding/call/block.h"

namespace cutlass_ops::layers {

// Of one call of a layer.
struct Options {
  ScalarType dtype;  // of its products' results
  std::optional<std::string> activation, kernel, backward_kernel;
  std::optional<int64_t> split_k;
  std::variant<std::monostate, Norm, Heads> pass;
};

// Where a weight's gradient goes.
struct Destination {
  ScalarType dtype;
  Tensor grad;  // the weight's own, if the product may add to that and give nothing
};

// What adapters add to a product: `left @ right`, or else a whole matrix. All may be undefined.
struct Addend {
  Tensor left, right, whole;

  bool empty() const { return !left.defined() && !whole.defined(); }
};

// An activation or its gradient as the products read it: by rows forward and in dgrad, and by
// columns in wgrad. Adapters read `columns` too, so with them those stay unquantized until
// wgrad.
struct Operand {
  Tensor rows, columns, row_scales, column_scales;
  Addend addend;  // to its product by rows. Of several gradients, the first has it
};

// The products that will read an operand.
struct Uses {
  bool by_rows, by_columns;
  bool by_adapters = false;
};

struct Activated {
  Operand hidden;
  Tensors preactivations;  // if they are saved. Those of ReLU are its result
};

// One matrix, or several that multiply the same input. Autograd can follow its products.
struct DenseWeight {
  at::TensorList matrices;

  static Operand read_input(const Tensor& x, Uses) { return {x, x}; }
  static Operand read_gradient(const Tensor& grad, Uses) { return {grad, grad}; }
  // From the gradient of their results side by side, that of each.
  std::vector<Operand> parts_of(const Operand& grad) const;

  // Their results side by side, plus a bias or a residual.
  Tensor forward(const Operand& x, const Tensor& added, const Options& options) const;
  // From the gradient of each matrix's result.
  Tensor dgrad(at::ArrayRef<Operand> grads, const Options& options) const;
  static Tensor wgrad(const Operand& grad, const Operand& x, const Destination& to);

  // The activation, or the gate, of its results.
  Activated activated(const Operand& x, at::TensorList biases, const Options& options, bool saves,
                      Uses uses) const;
  // The gradients of the preactivations from which its input was made.
  std::vector<Operand> dactivated(const Operand& grad, at::TensorList preactivations,
                                  const Options& options, Uses uses) const;

  // As `activated`, from plain products and the epilogue's reference.
  Activated activated_in_steps(const Operand& x, at::TensorList biases,
                               const Options& options) const;
};

// With all its products in FP8. docs/fp8.md has the recipe and its reasons. Several matrices
// are quantized into one, in which each starts a new block. The first of their gradients has the
// rows of all.
struct Fp8Weight {
  at::TensorList matrices;

  static Operand read_input(const Tensor& x, Uses uses);
  static Operand read_gradient(const Tensor& grad, Uses uses);
  std::vector<Operand> parts_of(const Operand& grad) const;

  Tensor forward(const Operand& x, const Tensor& added, const Options& options) const;
  Tensor dgrad(at::ArrayRef<Operand> grads, const Options& options) const;
  static Tensor wgrad(const Operand& grad, const Operand& x, const Destination& to);

  Activated activated(const Operand& x, at::TensorList biases, const Options& options, bool saves,
                      Uses uses) const;
  std::vector<Operand> dactivated(const Operand& grad, at::TensorList preactivations,
                                  const Options& options, Uses uses) const;
};

// Of their results.
std::vector<c10::SymInt> widths_of(at::TensorList matrices);
Tensor plain_product(const Tensor& a, const Tensor& b, std::optional<ScalarType> dtype = {});
// The activation or the gate by its reference.
Tensor activate(at::TensorList preactivations, const Options& options);

}  // namespace cutlass_ops::layers
