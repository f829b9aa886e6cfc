#include <c10/cuda/CUDAGuard.h>

#include "binding/backends.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops::cuda {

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
