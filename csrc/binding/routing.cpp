#include "binding/routing.h"

#include <ATen/ops/empty.h>

#include <list>

#include "binding/route_scaled.h"
#include "binding/route_verdict.h"

namespace cutlass_ops {
namespace {

constexpr const char* kNames[] = {"mm",
                                  "addmm",
                                  "bmm",
                                  "baddbmm",
                                  "mm.out",
                                  "addmm.out",
                                  "bmm.out",
                                  "baddbmm.out",
                                  "addmm_",
                                  "baddbmm_",
                                  "mm.dtype",
                                  "addmm.dtype",
                                  "bmm.dtype",
                                  "baddbmm.dtype",
                                  "mm.dtype_out",
                                  "addmm.dtype_out",
                                  "bmm.dtype_out",
                                  "baddbmm.dtype_out"};

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// An ATen overload, and where its arguments are. -1 marks one that it lacks.
struct Overload : Override {
  explicit Overload(const char* name)
      : Override(name, torch::CppFunction::makeFromBoxedFunction<route>, __FILE__) {}

  const int rank = name()[0] == 'b' ? 3 : 2;
  const int alpha = place("alpha"), beta = place("beta"), out_dtype = place("out_dtype");
  const int c = beta >= 0 ? 0 : -1, a = c + 1;
  const int out = op().operator_name().name.back() == '_' ? 0 : place("out");
};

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

// Never freed: other threads may outlive static objects.
std::list<Overload>& overloads() {
  static auto& all = *new std::list<Overload>(std::begin(kNames), std::end(kNames));
  return all;
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  Overload& overload = *std::find_if(overloads().begin(), overloads().end(),
                                     [&](const Overload& known) { return known.op() == op; });
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  const auto tensor_at = [&](int at) { return at < 0 ? OptionalTensor() : values[at].toTensor(); };
  const auto scalar_at = [&](int at) { return at < 0 ? Scalar(1) : values[at].toScalar(); };
  const OptionalTensor c = tensor_at(overload.c), out = tensor_at(overload.out);
  const Scalar alpha = scalar_at(overload.alpha), beta = scalar_at(overload.beta);
  Arguments arguments{values[overload.a].toTensor(), values[overload.a + 1].toTensor(), c, alpha,
                      beta};
  if (overload.out_dtype >= 0) arguments.out_dtype = values[overload.out_dtype].toScalarType();

  const Tensor &a = arguments.a, &b = arguments.b;
  if (is_timed_by_tuner() || a.dim() != overload.rank || b.dim() != overload.rank ||
      (overload.rank == 3 && a.size(0) != b.size(0))) {
    return overload.call_covered(keys, stack);
  }
  follow(judge(arguments, out), overload, arguments, out, keys, stack);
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

void set_routing(bool on, bool everything) {
  set_routes_everything(everything);
  for (Overload& overload : overloads()) overload.set_installed(on);
  grouped_mm().set_installed(on);
  set_scaled_routing(on);
}

}  // namespace cutlass_ops
