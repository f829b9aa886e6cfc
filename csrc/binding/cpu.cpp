// CPU tensors go through ATen, so that a model runs anywhere.
#include <ATen/OpMathType.h>
#include <ATen/ops/matmul.h>

#include "binding/backends.h"

namespace cutlass_ops::cpu {

Tensor gemm(const Arguments& arguments) {
  const Request request = request_of(arguments, compiled_menu());
  TORCH_CHECK(!request.kernel || request.stands_in, "gemm: kernel ", request.kernel->name,
              " needs CUDA tensors, but a is on ", arguments.a.device());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

  // As on the GPU, sums are wide and are rounded once, and a factor of 0 hides its operand's NaN.
  const ScalarType wide = at::toOpMathType(arguments.a.scalar_type());
  const int64_t k = arguments.alpha.toDouble() == 0 ? 0 : arguments.a.size(-1);
  Tensor sums =
      at::matmul(arguments.a.narrow(-1, 0, k).to(wide), arguments.b.narrow(-2, 0, k).to(wide));
  if (k > 0) sums.mul_(arguments.alpha.toDouble());
  const bool adds_c = arguments.reads_c() && !arguments.epilogue.is_backward();
  if (adds_c) sums.add_(*arguments.c, arguments.beta.toDouble());
  return sums.to(arguments.result_dtype()).contiguous();
}

}  // namespace cutlass_ops::cpu
