// The passes of linear_cross_entropy. Its Python op has checked and laid out the tensors.
#include <c10/cuda/CUDAGuard.h>

#include "binding/call/backends.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops::cuda {

Tensors exponentiate(const Arguments& arguments, const Tensor& terms,
                     const OptionalTensor& row_grads, float smoothing, float z_loss,
                     bool wants_gradient) {
  check_out(arguments, terms);
  const auto [plan, outputs] = fuse_into(arguments, terms);
  if (!plan.fused) return {};
  const auto& [epilogue, a, b, inputs, scalars, low_rank] = *arguments.fusion;
  const auto by_rows = [](const Tensor& own) {
    return View{own.mutable_data_ptr(), own.stride(0), 1, 0, *dtype_of(own.scalar_type())};
  };
  const Tensor losses = inputs[1].new_empty({terms.size(0)}),
               factors = inputs[1].new_empty({terms.size(0)});
  const Softmax job{by_rows(terms),
                    by_rows(outputs[1]),
                    by_rows(outputs[2]),
                    int(terms.size(0)),
                    int(terms.size(1)),
                    plan.tile.n,
                    inputs[0].const_data_ptr<int64_t>(),
                    inputs[1].const_data_ptr<float>(),
                    row_grads ? row_grads->const_data_ptr<float>() : nullptr,
                    losses.mutable_data_ptr<float>(),
                    factors.mutable_data_ptr<float>(),
                    float(scalars[0]),
                    float(scalars[1]),
                    smoothing,
                    z_loss,
                    wants_gradient};
  const c10::cuda::CUDAGuard guard(terms.device());
  C10_CUDA_CHECK(finish_softmax(job, terms.get_device(), c10::cuda::getCurrentCUDAStream()));
  return {losses, factors};
}

void balance_terms(const Tensor& terms, const Tensor& factors, const Tensor& row_grads,
                   const OptionalTensor& products) {
  if (terms.numel() == 0) return;
  const TermBalance job{{terms.mutable_data_ptr(), terms.stride(0), 1, 0, DType::bf16},
                        terms.size(0),
                        terms.size(1),
                        factors.const_data_ptr<float>(),
                        row_grads.const_data_ptr<float>(),
                        products ? products->mutable_data_ptr<float>() : nullptr};
  const c10::cuda::CUDAGuard guard(terms.device());
  C10_CUDA_CHECK(
      cutlass_ops::balance_terms(job, terms.get_device(), c10::cuda::getCurrentCUDAStream()));
}

}  // namespace cutlass_ops::cuda
