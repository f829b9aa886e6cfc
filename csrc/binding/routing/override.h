// Our CUDA kernel for an ATen op, and the way to the kernel that it covers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <list>
#include <mutex>

namespace cutlass_ops {

class Override {
 public:
  // `name` is as in "mm.out". torch's listings give `source` as the kernel's file.
  Override(const char* name, torch::CppFunction (*kernel)(), const char* source);

  const char* name() const { return name_; }
  const c10::OperatorHandle& op() const { return op_; }

  // Of an argument in the schema, or -1.
  int place(const char* argument) const {
    return op_.schema().argumentIndexWithName(argument).value_or(-1);
  }

  void set_installed(bool installed);

  // Runs what the op would run without this override.
  void call_covered(c10::DispatchKeySet keys, torch::jit::Stack* stack);

 private:
  using Covered = std::shared_ptr<const c10::SafeKernelFunction>;

  // The kernel under ours. It is looked up afresh if it is still `outdated`.
  Covered covered(const Covered& outdated);
  void register_kernel();

  const char* name_;
  c10::OperatorHandle op_;
  torch::CppFunction (*kernel_)();
  const char* source_;
  std::mutex mutex_;
  Covered covered_;
  std::optional<torch::Library> registration_;
};

// Ops that share one kernel. Each is an `Own`, which extends Override.
template <class Own, c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kKernel>
class Overrides {
 public:
  Overrides(std::initializer_list<const char*> names, const char* source) {
    for (const char* name : names) {
      all_.emplace_back(
          name, [] { return torch::CppFunction::makeFromBoxedFunction<kKernel>(); }, source);
    }
  }

  Own& operator[](const c10::OperatorHandle& op) const {
    return *std::find_if(all_.begin(), all_.end(), [&](const Own& own) { return own.op() == op; });
  }

  void set_installed(bool installed) const {
    for (Own& own : all_) own.set_installed(installed);
  }

 private:
  // Never freed: other threads may outlive static objects.
  std::list<Own>& all_ = *new std::list<Own>;
};

}  // namespace cutlass_ops
