#include "binding/ops/norm.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

#include "binding/call/backends.h"
#include "binding/ops/node.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {
namespace {

Tensor whole_gain(const Norm& norm, const Tensor& gain, ScalarType dtype) {
  if (!gain.defined()) return gain;
  return norm.offset == 0 ? gain.to(dtype) : gain.to(dtype).add(norm.offset);
}

Tensors dense(Tensors tensors) {
  for (Tensor& own : tensors) own = own.contiguous();
  return tensors;
}

Tensors factors_in_steps(const Norm& norm, const Tensor& x, const Tensor& residual) {
  const Tensor stream = residual.defined() ? residual.add(x, norm.scale) : x;
  const Tensor factors = stream.to(at::kFloat).square().mean(-1).add(norm.eps).rsqrt();
  return residual.defined() ? Tensors{factors, stream} : Tensors{factors};
}

// With kRuns off, these only allocate.
template <bool kRuns>
Tensors norm_forward_op(const Tensor& x, const OptionalTensor& given_gain,
                        const OptionalTensor& given_residual, double eps, double offset,
                        double scale, bool centers, bool adds_after,
                        std::optional<ScalarType> dtype) {
  const Norm norm{eps, offset, scale, centers, adds_after};
  const Tensor gain = given_gain.value_or(Tensor()), residual = given_residual.value_or(Tensor());
  if (kRuns && (!x.is_cuda() || x.numel() == 0))
    return dense(dtype ? norm_in_steps(norm, x, gain, residual, *dtype)
                       : factors_in_steps(norm, x, residual));
  const c10::SymIntArrayRef sizes = x.sym_sizes();
  Tensors results{x.new_empty_symint(sizes.slice(0, x.dim() - !dtype), dtype.value_or(at::kFloat))};
  if (residual.defined() && !adds_after)
    results.push_back(residual.new_empty_symint(x.sym_sizes()));
  if (kRuns)
    cuda::norm_forward(norm, x, gain, residual, results[0],
                       results.size() > 1 ? results[1] : Tensor(), !dtype);
  return results;
}

Tensors norm_backward_in_steps(const Norm& norm, const NormGrads& given,
                               std::optional<ScalarType> branch_dtype, bool wants_gain) {
  auto [dx, dgain] = norm_gradients_in_steps(norm, given.x, given.gain, given.dy);
  if (given.dstream.defined()) dx = dx.add(given.dstream);
  Tensors results{dx.to(given.x.scalar_type())};
  if (branch_dtype) results.push_back(dx.mul(norm.scale).to(*branch_dtype));
  if (wants_gain) results.push_back(dgain.to(given.gain.scalar_type()));
  return dense(results);
}

template <bool kRuns>
Tensors norm_backward_op(const Tensor& x, const OptionalTensor& given_gain, const Tensor& dy,
                         const OptionalTensor& given_dstream, double eps, double offset,
                         double scale, bool centers, std::optional<ScalarType> branch_dtype,
                         bool wants_gain) {
  const Norm norm{eps, offset, scale, centers};
  const Tensor gain = given_gain.value_or(Tensor()), dstream = given_dstream.value_or(Tensor());
  const NormGrads given{x, gain, dy, dstream};
  if (kRuns && (!x.is_cuda() || x.numel() == 0))
    return norm_backward_in_steps(norm, given, branch_dtype, wants_gain);
  Tensors results{x.new_empty_symint(x.sym_sizes())};
  if (branch_dtype) results.push_back(x.new_empty_symint(x.sym_sizes(), *branch_dtype));
  if (wants_gain) results.push_back(gain.new_empty_symint(gain.sym_sizes()));
  if (kRuns)
    cuda::norm_backward(norm, given, results[0], branch_dtype ? results[1] : Tensor(),
                        wants_gain ? results.back() : Tensor());
  return results;
}

}  // namespace

Tensor widened(const Tensor& tensor) { return tensor.to(at::toOpMathType(tensor.scalar_type())); }

bool suit_block_passes(at::TensorList tensors, ScalarType result) {
  const at::Device device = tensors[0].device();
  bool has_f16 = false, has_bf16 = false, has_others = false;
  const auto count = [&](ScalarType dtype) {
    (dtype == at::kHalf       ? has_f16
     : dtype == at::kBFloat16 ? has_bf16
                              : has_others) |= dtype != at::kFloat;
  };
  count(result);
  for (const Tensor& own : tensors) {
    if (own.defined() && own.device() != device) return false;
    if (own.defined()) count(own.scalar_type());
  }
  return device.is_cpu() || (device.is_cuda() && !has_others && !(has_f16 && has_bf16) &&
                             cuda::has_block_passes(device.index()));
}

Tensors norm_in_steps(const Norm& norm, const Tensor& x, const Tensor& gain, const Tensor& residual,
                      ScalarType dtype) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool adds_first = residual.defined() && !norm.adds_after;
  const Tensor stream = adds_first ? residual.add(x, norm.scale) : x;
  // torch's kernels take one dtype, and Gemma's 1 + weight needs the bits of float32.
  const bool is_uniform = stream.scalar_type() == dtype &&
                          (!gain.defined() || (gain.scalar_type() == dtype && norm.offset == 0));
  const ScalarType inner =
      is_uniform ? dtype : c10::promoteTypes(at::toOpMathType(dtype), stream.scalar_type());
  const OptionalTensor factors = if_defined(whole_gain(norm, gain, inner));
  Tensor y = norm.centers
                 ? at::layer_norm_symint(stream.to(inner), x.sym_size(-1), factors, {}, norm.eps)
                 : at::rms_norm_symint(stream.to(inner), x.sym_size(-1), factors, norm.eps);
  if (residual.defined() && norm.adds_after) y = y.add(residual);
  return adds_first ? Tensors{y.to(dtype), stream} : Tensors{y.to(dtype)};
}

std::pair<Tensor, Tensor> norm_gradients_in_steps(const Norm& norm, const Tensor& x,
                                                  const Tensor& gain, const Tensor& dy) {
  const auto centered = [&](const Tensor& own) {
    return norm.centers ? own.sub(own.mean(-1, true)) : own;
  };
  const Tensor values = centered(widened(x)),
               factor = values.square().mean(-1, true).add(norm.eps).rsqrt();
  const Tensor normalized = values.mul(factor);
  const Tensor grad =
      gain.defined() ? dy.mul(whole_gain(norm, gain, values.scalar_type())) : widened(dy);
  const Tensor dx =
      centered(grad).sub(normalized.mul(grad.mul(normalized).mean(-1, true))).mul(factor);
  return {dx, gain.defined() ? dy.mul(normalized).sum_to_size_symint(gain.sym_sizes()) : Tensor()};
}

Tensors norm_forward(const Norm& norm, const Tensor& x, const Tensor& gain, const Tensor& residual,
                     std::optional<ScalarType> dtype) {
  static const auto op = op_named<decltype(norm_forward_op<true>)>("cutlass_ops::_norm_forward");
  return op.call(x, if_defined(gain), if_defined(residual), norm.eps, norm.offset, norm.scale,
                 norm.centers, norm.adds_after, dtype);
}

std::array<Tensor, 3> norm_backward(const Norm& norm, const NormGrads& given,
                                    std::optional<ScalarType> branch_dtype, bool wants_gain) {
  static const auto op = op_named<decltype(norm_backward_op<true>)>("cutlass_ops::_norm_backward");
  const Tensors found =
      is_followed({given.dy, given.dstream})
          ? norm_backward_in_steps(norm, given, branch_dtype, wants_gain)
          : op.call(given.x, if_defined(given.gain), given.dy, if_defined(given.dstream), norm.eps,
                    norm.offset, norm.scale, norm.centers, branch_dtype, wants_gain);
  return {found[0], branch_dtype ? found[1] : Tensor(), wants_gain ? found.back() : Tensor()};
}

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  const std::string settings = "float eps, float offset, float scale, bool centers, ";
  define_pass(library, "_norm_forward",
              "(Tensor x, Tensor? gain, Tensor? residual, " + settings +
                  "bool adds_after, ScalarType? dtype) -> Tensor[]",
              TORCH_FN(norm_forward_op<true>), TORCH_FN(norm_forward_op<false>));
  define_pass(library, "_norm_backward",
              "(Tensor x, Tensor? gain, Tensor dy, Tensor? dstream, " + settings +
                  "ScalarType? branch_dtype, bool wants_gain) -> Tensor[]",
              TORCH_FN(norm_backward_op<true>), TORCH_FN(norm_backward_op<false>));
}

}  // namespace cutlass_ops
