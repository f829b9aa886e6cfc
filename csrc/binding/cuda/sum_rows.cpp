#include <c10/cuda/CUDAGuard.h>

#include "binding/call/backends.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops::cuda {

bool sum_rows(const Tensor& source, const OptionalTensor& factors, const OptionalTensor& places,
              const Tensor& target) {
  const View from{const_cast<void*>(source.const_data_ptr()), 0, 1, 0,
                  *dtype_of(source.scalar_type())};
  const View to{target.mutable_data_ptr(), 0, 1, 0, *dtype_of(target.scalar_type())};
  const int64_t terms = (factors ? factors : places)->numel();
  if (source.numel() == 0 || terms == 0 || size_of(to.dtype) != 2) return false;
  const int64_t rows = places ? places->size(0) : terms;
  const RowSums job{from,
                    to,
                    factors ? factors->const_data_ptr<float>() : nullptr,
                    places ? places->const_data_ptr<int32_t>() : nullptr,
                    rows,
                    target.numel() / rows,
                    int(terms / rows)};
  if (job.cols % RowSums::kRun != 0 || !source.is_contiguous() ||
      (factors && !factors->is_contiguous()) || (places && !places->is_contiguous()) ||
      !rows_aligned(from, kVectorBytes / size_of(from.dtype))) {
    return false;
  }
  const c10::cuda::CUDAGuard guard(target.device());
  C10_CUDA_CHECK(
      cutlass_ops::sum_rows(job, target.get_device(), c10::cuda::getCurrentCUDAStream()));
  return true;
}

}  // namespace cutlass_ops::cuda
