#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "binding/layers/support.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {
namespace {

template <c10::DeviceType kDevice>
Tensor gemm_in_autocast(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                        const Scalar& alpha, const Scalar& beta,
                        std::optional<ScalarType> out_dtype, OptionalName precision,
                        OptionalName kernel, std::optional<int64_t> split_k,
                        OptionalStream stream) {
  const StreamScope scope(stream, a);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto cast = [](const Tensor& tensor) {
    return tensor.defined() && tensor.device().type() == kDevice ? autocast_cast(tensor) : tensor;
  };
  const Tensor cast_a = cast(a);
  // A float32 c keeps its bits when the result has room for them.
  const bool keeps_c = !c || !c->defined() || c->scalar_type() == out_dtype;
  if (cast_a.element_size() == 2) precision.reset();
  return gemm_op().call(cast_a, cast(b), keeps_c ? c : cast(*c), alpha, beta, out_dtype, precision,
                        kernel, split_k, std::nullopt);
}

}  // namespace

TORCH_LIBRARY_IMPL(cutlass_ops, AutocastCUDA, library) {
  library.impl("gemm", TORCH_FN(gemm_in_autocast<at::kCUDA>));
}

TORCH_LIBRARY_IMPL(cutlass_ops, AutocastCPU, library) {
  library.impl("gemm", TORCH_FN(gemm_in_autocast<at::kCPU>));
}

}  // namespace cutlass_ops
