#include "binding/routing.h"

#include <ATen/ops/empty.h>

#include <atomic>
#include <list>

#include "binding/backends.h"
#include "binding/override.h"
#include "binding/route_policy.h"
#include "binding/route_record.h"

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

std::atomic<bool> routes_everything = false;
thread_local Timer timer = Timer::none;

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// An ATen overload, and where its arguments are. -1 marks one that it lacks.
struct Overload : Override {
  explicit Overload(const char* name)
      : Override(name, torch::CppFunction::makeFromBoxedFunction<route>, __FILE__) {}

  int place(const char* argument) const {
    return op().schema().argumentIndexWithName(argument).value_or(-1);
  }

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

// A dense CUDA tensor with no lazy negation or conjugation, and no names.
bool is_plain(const Tensor& tensor) {
  static const c10::DispatchKeySet kPlain =
      c10::DispatchKeySet({c10::DispatchKey::CUDA, c10::DispatchKey::ADInplaceOrView,
                           c10::DispatchKey::AutogradCUDA, c10::DispatchKey::AutocastCUDA,
                           c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot});
  return tensor.is_cuda() && tensor.is_floating_point() && kPlain.isSupersetOf(tensor.key_set());
}

// The result's shape, or else why torch is to run the call, or refuse it in its own words.
struct Verdict {
  const char* kept_because;
  c10::SymDimVector shape;
  std::optional<Problem> problem;  // if the menu could serve it
};

Verdict judge(const Arguments& arguments, const OptionalTensor& out) {
  if (timer == Timer::inductor)
    return {"Inductor was timing it, for a cache that outlasts routing"};
  const Tensor &a = arguments.a, &b = arguments.b;
  if (!a.is_floating_point()) return {"the menu has no kernel for this dtype"};
  if (!is_plain(a) || !is_plain(b) || (arguments.has_c() && !is_plain(*arguments.c)) ||
      (out && !is_plain(*out))) {
    return {"a tensor is named, or is a negative view"};
  }
  c10::SymDimVector shape;
  try {
    if (out) {
      check_out(arguments, *out);
      check_no_overlap(arguments, *out);
    }
    shape = result_shape(arguments);
  } catch (const c10::Error&) {
    return {"gemm refuses these arguments, as it does an out that needs resizing"};
  }
  const Problem problem = out ? problem_of(arguments, {}, *out)
                              : problem_of(arguments, {}, C10_AS_INTARRAYREF_SLOW(shape));
  if (routes_everything) return {nullptr, shape, problem};
  const int index = a.get_device();
  return {reason_to_keep(arguments, problem, compiled_menu(), cuda::whole_device(index), index),
          shape, problem};
}

template <class Run>
void follow(const Verdict& verdict, Override& own, const Arguments& arguments,
            c10::DispatchKeySet keys, torch::jit::Stack* stack, Run run) {
  const auto& [kept_because, shape, problem] = verdict;
  if (kept_because) {
    // The call takes its arguments off the stack, and counts only if it is no error.
    const Route kept = route_of(own.name(), arguments, nullptr, kept_because);
    own.call_covered(keys, stack);
    return count(kept, problem);
  }
  cuda::Ran ran = run(shape);
  if (ran.kernel) count(route_of(own.name(), arguments, ran.kernel, nullptr), problem);
  torch::jit::drop(*stack, own.op().schema().arguments().size());
  stack->emplace_back(std::move(ran.result));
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
  if (timer == Timer::tuner || a.dim() != overload.rank || b.dim() != overload.rank ||
      (overload.rank == 3 && a.size(0) != b.size(0))) {
    return overload.call_covered(keys, stack);
  }
  follow(judge(arguments, out), overload, arguments, keys, stack, [&](const auto& shape) {
    return out ? cuda::gemm_into(arguments, *out)
               : cuda::gemm(arguments, C10_AS_INTARRAYREF_SLOW(shape));
  });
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
  if (timer == Timer::tuner || a.dim() < 2 || b.dim() < 2 || has_options || a.element_size() > 4 ||
      is_batch == offsets.has_value()) {
    return grouped_mm().call_covered(keys, stack);
  }
  const Verdict verdict = offsets && a.dim() == 3 ? Verdict{"the menu has no groups in N"}
                          : offsets && (a.size(1) == 0 || offsets->numel() == 0)
                              ? Verdict{"there is no product to compute"}
                              : judge(arguments, {});
  follow(verdict, grouped_mm(), arguments, keys, stack, [&](const auto& shape) {
    return cuda::gemm_into(arguments, empty_as_torchs(arguments, shape));
  });
}

}  // namespace

void set_routing(bool on, bool everything) {
  routes_everything = everything;
  for (Overload& overload : overloads()) on ? overload.install() : overload.remove();
  on ? grouped_mm().install() : grouped_mm().remove();
}

Timer set_timer(Timer own) { return std::exchange(timer, own); }

}  // namespace cutlass_ops
