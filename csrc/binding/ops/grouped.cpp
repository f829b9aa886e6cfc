// grouped_gemm's product, and its derivatives.
#include <ATen/core/LegacyTypeDispatch.h>

#include "binding/ops/node.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {
namespace {

Tensor grouped(const Tensor& a, const Tensor& b, const Tensor& offsets, const OptionalTensor& bias,
               std::optional<ScalarType> out_dtype, OptionalName kernel) {
  const Scalar one = 1;
  Arguments arguments{a, b, bias, one, one, out_dtype, {}, kernel};
  arguments.offsets = &offsets;
  const c10::SymDimVector shape = result_shape(arguments);
  const bool has_k = a.size(1) > 0, has_groups = offsets.numel() > 0;
  if (!has_groups || (!has_k && !arguments.has_c())) {
    return a.new_zeros_symint(shape, arguments.result_dtype());
  }
  if (has_k) return compute(arguments);
  // Only a product's kernel can tell whose bias a row gets.
  at::DimVector sizes(b.sizes());
  sizes.end()[-2] = 1;
  return grouped(a.new_zeros({a.size(0), 1}), b.new_zeros(sizes), offsets, bias, out_dtype, kernel);
}

struct GroupedBackward final : ProductBackward {
  autograd::SavedVariable offsets;
  bool b_is_column_major;

  std::string name() const override { return "GroupedBackward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    autograd::variable_list inputs(3);
    if (!grads[0].defined()) return inputs;
    const Tensor grad = grads[0].to(dtype), ends = offsets.unpack();
    const auto product = [&](const Tensor& x, const Tensor& y) {
      return grouped_op().call(x, y, ends, {}, {}, {});
    };
    const bool in_m = grad.dim() == 2;
    if (task_should_compute_output(0)) {
      inputs[0] = in_m ? product(grad, b.unpack().mT()) : product(b.unpack(), grad.mT()).mT();
    }
    if (task_should_compute_output(1)) {
      // In its weight's layout, a gradient is kept without a copy.
      inputs[1] = in_m && b_is_column_major ? product(grad.mT(), a.unpack()).mT()
                                            : product(a.unpack().mT(), grad);
    }
    if (task_should_compute_output(2)) {
      inputs[2] =
          in_m ? product(grads[0].new_ones_symint({1, grad.sym_size(0)}), grads[0]).squeeze(1)
               : grads[0].sum(1);
    }
    return inputs;
  }
};

Tensor grouped_with_derivatives(c10::DispatchKeySet keys, const Tensor& a, const Tensor& b,
                                const Tensor& offsets, const OptionalTensor& bias,
                                std::optional<ScalarType> out_dtype, OptionalName kernel) {
  const Tensor result = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return grouped_op().redispatch(keys & c10::after_autograd_keyset, a, b, offsets, bias,
                                   out_dtype, kernel);
  }();
  if (autograd::compute_requires_grad(a, b, bias)) {
    const auto node = record_product<GroupedBackward>(result, a, b, bias);
    node->offsets = autograd::SavedVariable(offsets, false);
    node->b_is_column_major = is_column_major(b);
  }

  Tensor tangent;
  const auto add_product = [&](const Tensor& x, const Tensor& y, const OptionalTensor& added) {
    const Tensor term = grouped_op().call(x, y, offsets, added, out_dtype, {});
    tangent = tangent.defined() ? tangent.add(term) : term;
  };
  if (autograd::isFwGradDefined(a)) add_product(a._fw_grad(0), b._fw_primal(0), {});
  if (autograd::isFwGradDefined(b)) add_product(a._fw_primal(0), b._fw_grad(0), {});
  if (autograd::isFwGradDefined(bias)) {
    add_product(a._fw_primal(0).narrow(1, 0, 0), b._fw_primal(0).narrow(-2, 0, 0),
                bias->_fw_grad(0));
  }
  if (tangent.defined()) result._set_fw_grad(tangent, 0, /*is_inplace_op=*/false);
  return result;
}

}  // namespace

const c10::TypedOperatorHandle<GroupedOp>& grouped_op() {
  static const auto op = op_named<GroupedOp>("cutlass_ops::_grouped");
  return op;
}

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  library.set_python_module("cutlass_ops._ops.grouped_gemm");
  define_op(library, "_grouped",
            "(Tensor a, Tensor b, Tensor offsets, Tensor? bias=None, ScalarType? out_dtype=None, "
            "str? kernel_name=None) -> Tensor",
            TORCH_FN(grouped), TORCH_FN(grouped_with_derivatives));
}

}  // namespace cutlass_ops
