#include "binding/layers/logits.h"

#include <ATen/OpMathType.h>

#include "binding/call/backends.h"
#include "binding/ops/node.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {

at::Tensor sums_without_ignored(const at::Tensor& x, const at::Tensor& weight,
                                const std::optional<at::Tensor>& bias, const at::Tensor& targets,
                                int64_t ignore_index) {
  const at::Tensor rows = [&] {
    const at::NoGradGuard no_grad;
    return cuda::without_ignored(x.resolve_neg(), targets, ignore_index);
  }();
  // The loss gives those rows a gradient of 0 already, so the copy's gradient goes straight to x.
  if (autograd::compute_requires_grad(x))
    autograd::impl::set_gradient_edge(rows, autograd::impl::gradient_edge(x));
  return gemm_op().call(rows, weight.t(), bias, 1, 1, at::toOpMathType(x.scalar_type()), {}, {}, {},
                        {});
}

}  // namespace cutlass_ops
