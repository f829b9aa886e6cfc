#include "binding/call/settings.h"

#include <ATen/Context.h>
#include <c10/util/env.h>

#include <atomic>

#include "kernels/common/dependent_launch.h"

namespace cutlass_ops::settings {
namespace {

std::atomic<int> reserved_sms = 0;
std::atomic<bool> batch_invariant = false;

}  // namespace

bool allows_tf32() {
  // torch's own linear algebra forbids TF32 inside some of its formulas.
  return !at::NoTF32Guard::should_disable_tf32() &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

bool bans_tf32() { return c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0"; }

bool forbids_split_k(c10::ScalarType dtype) {
  constexpr auto kForbidden = at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
  const at::Context& context = at::globalContext();
  return (dtype == at::kHalf && context.allowFP16ReductionCuBLAS() == kForbidden) ||
         (dtype == at::kBFloat16 && context.allowBF16ReductionCuBLAS() == kForbidden);
}

bool allows_float16_sums() { return at::globalContext().allowFP16AccumulationCuBLAS(); }

void set_batch_invariant(bool on) { batch_invariant = on; }

bool is_batch_invariant() { return batch_invariant; }

void set_reserved_sms(int count) { reserved_sms = count; }

void set_dependent_launch(bool on) { allows_dependent_launch = on; }

int sms_to_leave_free() {
  return std::max<int>(reserved_sms, at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0));
}

}  // namespace cutlass_ops::settings
