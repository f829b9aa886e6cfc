// Routes torch's _grouped_mm.
#include <ATen/ops/empty.h>

#include "binding/routing/routing.h"
#include "binding/routing/verdict.h"

namespace cutlass_ops {
namespace {

// The result of _grouped_mm has rows of whole vectors.
Tensor empty_as_torchs(const Arguments& arguments, c10::SymDimVector shape) {
  const int64_t cols = shape.back().expect_int();
  shape.back() = round_up(cols, kVectorBytes / arguments.a.element_size());
  const Tensor padded = at::empty_symint(shape, arguments.a.options());
  shape.back() = cols;
  padded.unsafeGetTensorImpl()->set_sizes_and_strides(shape,
                                                      c10::SymDimVector(padded.sym_strides()));
  return padded;
}

void route_groups(const c10::OperatorHandle&, c10::DispatchKeySet keys, torch::jit::Stack* stack);

Override& grouped_mm() {
  static auto& own = *new Override(
      "_grouped_mm", torch::CppFunction::makeFromBoxedFunction<route_groups>, __FILE__);
  return own;
}

// With no offsets, it is a batch.
void route_groups(const c10::OperatorHandle&, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto values = torch::jit::last(*stack, 5);
  const Tensor &a = values[0].toTensor(), &b = values[1].toTensor();
  const OptionalTensor offsets = values[2].toOptional<Tensor>(), no_c;
  const Scalar one = 1;
  Arguments arguments{a, b, no_c, one, one};
  arguments.offsets = offsets ? &*offsets : nullptr;
  const bool is_batch = a.dim() == 3 && b.dim() == 3 && a.size(0) == b.size(0);
  const bool has_options = !values[3].isNone() || values[4].toOptional<ScalarType>().value_or(
                                                      a.scalar_type()) != a.scalar_type();
  if (is_timed_by_tuner() || a.dim() < 2 || b.dim() < 2 || has_options || a.element_size() > 4 ||
      is_batch == offsets.has_value()) {
    return grouped_mm().call_covered(keys, stack);
  }
  const Verdict verdict = offsets && a.dim() == 3 ? Verdict{"the menu has no groups in N"}
                          : offsets && (a.size(1) == 0 || offsets->numel() == 0)
                              ? Verdict{"there is no product to compute"}
                              : judge(arguments, {});
  const OptionalTensor out =
      verdict.kept_because ? OptionalTensor() : empty_as_torchs(arguments, verdict.shape);
  follow(verdict, grouped_mm(), arguments, out, keys, stack);
}

}  // namespace

void set_grouped_routing(bool on) { grouped_mm().set_installed(on); }

}  // namespace cutlass_ops
