#include "binding/routing.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>

#include "binding/backends.h"

namespace cutlass_ops {
namespace {

// Shapes that keep changing must not make the record grow without end.
constexpr size_t kMaxRoutes = 1 << 16;

// An ATen overload, and where its arguments are. -1 marks one that it lacks.
struct Overload {
  const char* name;
  c10::OperatorHandle op;
  c10::SafeKernelFunction original;
  int rank, c, a, beta, alpha, out_dtype, out;
};

Overload describe_overload(const char* name) {
  const c10::OperatorName parts = torch::jit::parseName(std::string("aten::") + name);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(parts.name.c_str(),
                                                                 parts.overload_name.c_str());
  const auto place = [&](const char* argument) {
    return op.schema().argumentIndexWithName(argument).value_or(-1);
  };
  const bool adds = place("beta") >= 0, in_place = parts.name.back() == '_';
  return {name,
          op,
          op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA),
          name[0] == 'b' ? 3 : 2,
          adds ? 0 : -1,
          adds ? 1 : 0,
          place("beta"),
          place("alpha"),
          place("out_dtype"),
          in_place ? 0 : place("out")};
}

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

// Filled each time that routing starts, since torch may replace its own kernels in between. Never
// freed: other threads may outlive static objects.
std::vector<Overload>& overloads = *new std::vector<Overload>;

std::mutex record_mutex;
std::map<Route, int64_t> record;

void count(const Overload& overload, const Arguments& arguments, const Kernel* kernel) {
  if (!kernel) return;
  const Tensor &a = arguments.a, &b = arguments.b;
  const Route route{overload.name, kernel->dtype, a.dim() == 3 ? a.size(0) : 1,
                    a.size(-2),    b.size(-1),    a.size(-1),
                    kernel};
  const std::lock_guard lock(record_mutex);
  if (record.size() < kMaxRoutes || record.count(route)) ++record[route];
}

// A dense CUDA tensor with no lazy negation or conjugation, and no names.
bool is_plain(const Tensor& tensor) {
  static const c10::DispatchKeySet kPlain =
      c10::DispatchKeySet({c10::DispatchKey::CUDA, c10::DispatchKey::ADInplaceOrView,
                           c10::DispatchKey::AutogradCUDA, c10::DispatchKey::AutocastCUDA,
                           c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot});
  return tensor.is_cuda() && tensor.is_floating_point() && kPlain.isSupersetOf(tensor.key_set());
}

// The result's shape, or nothing for a call that torch must serve, or refuse in its own words.
std::optional<c10::SymDimVector> shape_if_served(const Overload& overload,
                                                 const Arguments& arguments,
                                                 const OptionalTensor& out) {
  const Tensor &a = arguments.a, &b = arguments.b;
  if (!is_plain(a) || !is_plain(b) || (arguments.has_c() && !is_plain(*arguments.c)) ||
      (out && !is_plain(*out)) || a.dim() != overload.rank || b.dim() != overload.rank ||
      (overload.rank == 3 && a.size(0) != b.size(0))) {
    return std::nullopt;
  }
  try {
    if (out) {
      check_out(arguments, *out);
      check_no_overlap(arguments, *out);
    }
    return result_shape(arguments);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Overload& overload = *std::find_if(overloads.begin(), overloads.end(),
                                           [&](const Overload& known) { return known.op == op; });
  const size_t count_of_arguments = op.schema().arguments().size();
  const auto values = torch::jit::last(*stack, count_of_arguments);
  const auto tensor_at = [&](int at) { return at < 0 ? OptionalTensor() : values[at].toTensor(); };
  const auto scalar_at = [&](int at) { return at < 0 ? Scalar(1) : values[at].toScalar(); };
  const OptionalTensor c = tensor_at(overload.c), out = tensor_at(overload.out);
  const Scalar alpha = scalar_at(overload.alpha), beta = scalar_at(overload.beta);
  Arguments arguments{values[overload.a].toTensor(), values[overload.a + 1].toTensor(), c, alpha,
                      beta};
  if (overload.out_dtype >= 0) arguments.out_dtype = values[overload.out_dtype].toScalarType();

  const auto shape = shape_if_served(overload, arguments, out);
  if (!shape) return overload.original.callBoxed(op, keys, stack);
  Tensor result = out ? *out : cuda::empty_result(arguments, C10_AS_INTARRAYREF_SLOW(*shape));
  count(overload, arguments, cuda::gemm_into(arguments, result));
  torch::jit::drop(*stack, count_of_arguments);
  stack->emplace_back(std::move(result));
}

// torch warns of an overridden kernel, which is just what the user asked for.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void set_routing(bool on) {
  static auto* const overrides = new std::optional<torch::Library>;
  if (on == overrides->has_value()) return;
  if (!on) return overrides->reset();

  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  overloads.clear();
  for (const char* name : kNames) overloads.push_back(describe_overload(name));
  overrides->emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const Overload& overload : overloads) {
    (*overrides)->impl(overload.name, torch::CppFunction::makeFromBoxedFunction<route>());
  }
}

std::map<Route, int64_t> routed_calls(bool clear) {
  const std::lock_guard lock(record_mutex);
  return clear ? std::exchange(record, {}) : record;
}

}  // namespace cutlass_ops
