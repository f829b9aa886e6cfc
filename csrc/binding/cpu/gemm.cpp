// CPU tensors go through ATen, so that a model runs anywhere.
#include <ATen/OpMathType.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/zeros.h>

#include "binding/call/backends.h"
#include "binding/call/groups.h"

namespace cutlass_ops::cpu {
namespace {

// matmul changes the stride of a dimension of size 1, and with it the order of the sums. torch's
// own gradients go straight to bmm.
Tensor multiply(const Tensor& a, const Tensor& b) {
  const bool are_batches = a.dim() == 3 && b.dim() == 3 && a.size(0) == b.size(0);
  return are_batches ? at::bmm(a, b) : at::matmul(a, b);
}

Tensor group_by_group(const Arguments& all) {
  const bool in_m = grouped_of(all) == Grouped::in_m;
  const Tensor result =
      at::zeros_symint(result_shape(all), all.a.options().dtype(all.result_dtype()));
  const auto offsets = all.offsets->accessor<int32_t, 1>();
  for (int64_t group = 0, begin = 0; group < offsets.size(0); ++group) {
    const int64_t end = std::clamp<int64_t>(offsets[group], begin, all.a.size(!in_m));
    const Tensor a = all.a.slice(!in_m, begin, end);
    const Tensor b = in_m ? all.b[group] : all.b.slice(0, begin, end);
    const OptionalTensor bias = all.has_c() ? OptionalTensor((*all.c)[group]) : std::nullopt;
    (in_m ? result.slice(0, begin, end) : result[group])
        .copy_(gemm({a, b, bias, all.alpha, all.beta, all.out_dtype}));
    begin = end;
  }
  return result;
}

}  // namespace

void check_unforced(const Arguments& arguments) {
  const Request request = request_of(arguments, compiled_menu());
  TORCH_CHECK(!request.kernel, "gemm: kernel ", request.kernel->name,
              " needs CUDA tensors, but a is on ", arguments.a.device());
}

Tensor gemm(const Arguments& arguments) {
  check_unforced(arguments);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (arguments.offsets) return group_by_group(arguments);

  // As on the GPU, sums are wide and are rounded once, and a factor of 0 hides its operand's NaN.
  const ScalarType wide = at::toOpMathType(arguments.a.scalar_type());
  const int64_t k = arguments.reads_factors() ? arguments.a.size(-1) : 0;
  Tensor sums =
      multiply(arguments.a.narrow(-1, 0, k).to(wide), arguments.b.narrow(-2, 0, k).to(wide));
  if (k > 0) sums.mul_(arguments.alpha.toDouble());
  if (arguments.reads_c()) sums.add_(*arguments.c, arguments.beta.toDouble());
  return sums.to(arguments.result_dtype()).contiguous();
}

}  // namespace cutlass_ops::cpu
