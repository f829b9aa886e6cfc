#include "binding/routing/override.h"

namespace cutlass_ops {
namespace {

c10::OperatorHandle aten_op(const char* name) {
  const c10::OperatorName parts = torch::jit::parseName(std::string("aten::") + name);
  return c10::Dispatcher::singleton().findSchemaOrThrow(parts.name.c_str(),
                                                        parts.overload_name.c_str());
}

// torch warns of an overridden kernel, which is just what the user asked for.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// torch has no other way to tell that a kernel's library has removed it.
bool says_removed(const c10::Error& error, const c10::SafeKernelFunction& kernel) {
  return error.msg() == "SafeKernelFunction has been invalidated " + kernel.debug();
}

}  // namespace

Override::Override(const char* name, torch::CppFunction (*kernel)(), const char* source)
    : name_(name), op_(aten_op(name)), kernel_(kernel), source_(source) {}

void Override::set_installed(bool installed) {
  const std::lock_guard lock(mutex_);
  if (!installed) registration_.reset();
  if (installed && !registration_) register_kernel();
}

void Override::call_covered(c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Covered kernel = covered(nullptr);
  try {
    kernel->callBoxed(op_, keys, stack);
  } catch (const c10::Error& error) {
    if (!says_removed(error, *kernel)) throw;
    covered(kernel)->callBoxed(op_, keys, stack);
  }
}

Override::Covered Override::covered(const Covered& outdated) {
  const std::lock_guard lock(mutex_);
  if (covered_ == outdated) register_kernel();
  return covered_;
}

// The dispatcher shows only the kernel on top, so ours steps aside to look under it.
void Override::register_kernel() {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  registration_.reset();
  covered_ = std::make_shared<c10::SafeKernelFunction>(
      op_.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
  registration_.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, source_, 0);
  registration_->impl(name_, kernel_());
}

}  // namespace cutlass_ops
