#include "binding/settings.h"

#include <ATen/Context.h>
#include <c10/util/env.h>

namespace cutlass_ops::settings {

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

}  // namespace cutlass_ops::settings
