// gram's product, and its derivatives. As an op of its own, no tracer can part x from its
// transpose.
#include <ATen/core/LegacyTypeDispatch.h>

#include "binding/ops/node.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {
namespace {

Tensor gram(const Tensor& x, const OptionalTensor& c, const Scalar& alpha, const Scalar& beta,
            std::optional<ScalarType> out_dtype, OptionalName precision, OptionalName kernel) {
  return compute({x, x.mT(), c, alpha, beta, out_dtype, precision, kernel});
}

const auto& gram_op() {
  static const auto op = op_named<decltype(gram)>("cutlass_ops::_gram");
  return op;
}

// Both factors' gradients come from one product.
struct GramBackward final : ProductBackward {
  Scalar alpha, beta;
  std::optional<std::string> precision;

  std::string name() const override { return "GramBackward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    autograd::variable_list inputs(2);
    if (!grads[0].defined()) return inputs;
    if (task_should_compute_output(0)) {
      const Tensor x = a.unpack(), both = grads[0].add(grads[0].mT()).to(x.scalar_type());
      const auto product = [&](const Tensor& left, const Tensor& right) {
        return gemm_op().call(left, right, {}, alpha, 0, {}, precision, {}, {}, {});
      };
      inputs[0] = is_column_major(x) ? product(x.mT(), both).mT() : product(both, x);
    }
    if (task_should_compute_output(1)) inputs[1] = times(grads[0], beta);
    return inputs;
  }
};

Tensor gram_with_derivatives(c10::DispatchKeySet keys, const Tensor& x, const OptionalTensor& c,
                             const Scalar& alpha, const Scalar& beta,
                             std::optional<ScalarType> out_dtype, OptionalName precision,
                             OptionalName kernel) {
  const Tensor result = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return gram_op().redispatch(keys & c10::after_autograd_keyset, x, c, alpha, beta, out_dtype,
                                precision, kernel);
  }();
  if (autograd::compute_requires_grad(x, c)) {
    const auto node = make_node<GramBackward>();
    node->set_next_edges(autograd::collect_next_edges(x, c));
    if (x.requires_grad()) node->a = autograd::SavedVariable(x, false);
    node->alpha = alpha;
    node->beta = beta;
    node->precision = precision;
    autograd::set_history(result, node);
  }

  Tensor tangent;
  if (autograd::isFwGradDefined(x)) {
    const Tensor half = gemm_op().call(x._fw_grad(0), x._fw_primal(0).mT(), {}, alpha, 0, out_dtype,
                                       precision, {}, {}, {});
    tangent = half.add(half.mT());
  }
  if (autograd::isFwGradDefined(c)) {
    const Tensor term = tangent_of_c(*c, beta, result);
    tangent = tangent.defined() ? tangent.add(term) : term;
  }
  if (tangent.defined()) result._set_fw_grad(tangent, 0, /*is_inplace_op=*/false);
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  library.set_python_module("cutlass_ops._ops.gram");
  define_op(library, "_gram",
            "(Tensor x, Tensor? c, Scalar alpha, Scalar beta, ScalarType? out_dtype, "
            "str? precision, str? kernel_name) -> Tensor",
            TORCH_FN(gram), TORCH_FN(gram_with_derivatives));
}

}  // namespace cutlass_ops
