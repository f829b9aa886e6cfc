#include "binding/softmax.h"

#include "binding/backends.h"

namespace cutlass_ops {

std::vector<Tensor> exponentiate(Arguments arguments, const SoftmaxCall& call, const Tensor& out) {
  const Tensor losses = call.target_sums.new_empty({out.size(0)});
  const Tensor factors = call.target_sums.new_empty({out.size(0)});
  const Softmax softmax{call.targets.const_data_ptr<int64_t>(),
                        call.target_sums.const_data_ptr<float>(),
                        call.row_grads ? call.row_grads->const_data_ptr<float>() : nullptr,
                        losses.mutable_data_ptr<float>(),
                        factors.mutable_data_ptr<float>(),
                        call.scale,
                        call.cap,
                        call.smoothing,
                        call.z_loss,
                        call.wants_gradient};
  arguments.epilogue = {Epilogue::Op::exponentiate};
  arguments.softmax = &softmax;
  check_out(arguments, out);
  return cuda::gemm_into(arguments, out).fused ? std::vector{losses, factors}
                                               : std::vector<Tensor>();
}

}  // namespace cutlass_ops
