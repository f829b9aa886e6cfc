#include "kernels/timing/wmma_baseline.h"

#include <c10/cuda/CUDAGuard.h>

#include "binding/call/backends.h"

namespace cutlass_ops::cuda {

Tensor wmma_baseline(const Arguments& arguments) {
  const Tensor &a = arguments.a, &b = arguments.b;
  const c10::SymDimVector shape = result_shape(arguments);
  const auto suits = [](const Tensor& tensor) {
    return tensor.is_cuda() && tensor.dim() == 2 && tensor.is_contiguous() &&
           tensor.storage_offset() == 0 && tensor.size(0) % 16 == 0 && tensor.size(1) % 16 == 0;
  };
  TORCH_CHECK(a.scalar_type() == at::kHalf && suits(a.mT()) && suits(b.mT()) && arguments.has_c() &&
                  suits(*arguments.c) && arguments.c->sym_sizes().equals(shape),
              "the WMMA baseline takes column-major float16 a and b, a whole row-major c, and "
              "extents that are multiples of 16");

  const c10::cuda::CUDAGuard guard(a.device());
  const Tensor d = arguments.c->new_empty(arguments.c->sizes());
  const auto view = [](const Tensor& tensor) {
    return View{tensor.data_ptr(), tensor.stride(0), tensor.stride(1), 0,
                tensor.scalar_type() == at::kHalf ? DType::f16 : DType::f32};
  };
  Launch launch{{1, a.size(0), b.size(1), a.size(1)}, {}, {}, {}, view(a), view(b)};
  launch.out = {view(d), view(*arguments.c), arguments.alpha.toDouble(), arguments.beta.toDouble()};
  launch.device = a.device().index();
  launch.stream = c10::cuda::getCurrentCUDAStream();
  C10_CUDA_CHECK(cutlass_ops::wmma_baseline(launch));
  return d;
}

}  // namespace cutlass_ops::cuda
