// Has torch's `linear` add its bias in the product, whatever the strides of its input.
#include <ATen/core/Tensor.h>
#include <ATen/ops/linear_native.h>
#include <torch/library.h>

#include "binding/call/arguments.h"
#include "binding/routing/routing.h"

namespace cutlass_ops {
namespace {

// Unless its input is a matrix or is contiguous, torch rounds the product before it adds the bias.
Tensor linear_of_rows(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  // That later step takes a bias of another dtype or device too, which addmm refuses.
  const bool suits_addmm = bias && bias->defined() && bias->dim() < 2 &&
                           bias->dtype() == x.dtype() && bias->device() == x.device();
  if (!suits_addmm || x.dim() == 0 || x.dim() == 2 || weight.dim() != 2 ||
      x.layout() != at::kStrided)
    return at::native::linear(x, weight, bias);
  c10::SymDimVector shape(x.sym_sizes());
  shape.back() = weight.sym_size(0);
  const Tensor rows = x.dim() == 1 ? x.unsqueeze(0) : x.flatten(0, -2);
  return at::native::linear(rows, weight, bias).view_symint(shape);
}

}  // namespace

// torch makes `linear` of other ops above autograd, or below it in inference mode.
void set_linear_override(bool on) {
  static auto& registration = *new std::optional<torch::Library>;
  if (!on) registration.reset();
  if (!on || registration) return;
  registration.emplace(torch::Library::IMPL, "aten", std::nullopt, __FILE__, 0);
  for (const auto key : {c10::DispatchKey::AutogradCUDA, c10::DispatchKey::CUDA}) {
    registration->impl("linear", key, TORCH_FN(linear_of_rows));
  }
}

}  // namespace cutlass_ops
