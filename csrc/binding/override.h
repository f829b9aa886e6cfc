// Our CUDA kernel for an ATen op, and the way to the kernel that it covers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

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

}  // namespace cutlass_ops
