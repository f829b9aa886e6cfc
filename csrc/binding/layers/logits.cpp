#include "binding/layers/logits.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/functions/basic_ops.h>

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
  // The loss gives those rows a gradient of 0 already.
  if (autograd::compute_requires_grad(x)) {
    const auto node = make_node<autograd::Identity>();
    node->set_next_edges(autograd::collect_next_edges(x));
    autograd::set_history(rows, node);
  }
  return gemm_op().call(rows, weight.t(), bias, 1, 1, at::toOpMathType(x.scalar_type()), {}, {}, {},
                        {});
}

}  // namespace cutlass_ops
