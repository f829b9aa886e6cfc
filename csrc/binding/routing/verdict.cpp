#include "binding/routing/verdict.h"

#include <atomic>

#include "binding/routing/policy.h"
#include "binding/routing/record.h"

namespace cutlass_ops {
namespace {

std::atomic<bool> routes_everything = false;
thread_local Timer timer = Timer::none;

}  // namespace

bool is_plain(const Tensor& tensor) {
  static const c10::DispatchKeySet kPlain =
      c10::DispatchKeySet({c10::DispatchKey::CUDA, c10::DispatchKey::ADInplaceOrView,
                           c10::DispatchKey::AutogradCUDA, c10::DispatchKey::AutocastCUDA,
                           c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot});
  return tensor.is_cuda() && kPlain.isSupersetOf(tensor.key_set());
}

void set_routes_everything(bool everything) { routes_everything = everything; }

Timer set_timer(Timer own) { return std::exchange(timer, own); }

bool is_timed_by_tuner() { return timer == Timer::tuner; }

Verdict judge(const Arguments& arguments, const OptionalTensor& out) {
  if (timer == Timer::inductor)
    return {"Inductor was timing it, for a cache that outlasts routing"};
  const Tensor &a = arguments.a, &b = arguments.b;
  if (!a.is_floating_point() && !arguments.scaled) return {"the menu has no kernel for this dtype"};
  const auto is_usable = [&](const Tensor& own) {
    return is_plain(own) && (own.is_floating_point() || arguments.scaled);
  };
  const auto suits = [&](const OptionalTensor& own) {
    return !own || !own->defined() || is_usable(*own);
  };
  if (!is_usable(a) || !is_usable(b) || !suits(arguments.c) || !suits(out) ||
      (arguments.scaled && !(suits(arguments.scaled->a) && suits(arguments.scaled->b)))) {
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
  if (problem.is_scaled() && !has_product(problem)) return {"there is no product to compute"};
  const int index = a.get_device();
  const Device& device = cuda::whole_device(index);
  if (routes_everything && (!problem.is_scaled() || compiled_menu().serves(problem, device)))
    return {nullptr, shape, problem};
  return {reason_to_keep(arguments, problem, compiled_menu(), device, index), shape, problem};
}

void follow(const Verdict& verdict, Override& own, const Arguments& arguments,
            const OptionalTensor& out, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& [kept_because, shape, problem] = verdict;
  if (kept_because) {
    // The call takes its arguments off the stack, and counts only if it is no error.
    const Route kept = route_of(own.name(), arguments, nullptr, kept_because);
    own.call_covered(keys, stack);
    return count(kept, problem);
  }
  cuda::Ran ran = out ? cuda::gemm_into(arguments, *out)
                      : cuda::gemm(arguments, C10_AS_INTARRAYREF_SLOW(shape));
  if (ran.kernel) count(route_of(own.name(), arguments, ran.kernel, nullptr), problem);
  torch::jit::drop(*stack, own.op().schema().arguments().size());
  stack->emplace_back(std::move(ran.result));
}

}  // namespace cutlass_ops
