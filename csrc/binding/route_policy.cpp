#include "binding/route_policy.h"

#include "binding/loaded_tuning.h"
#include "binding/settings.h"
#include "core/advantage.h"

namespace cutlass_ops {

const char* reason_to_keep(const Arguments& arguments, const Menu& menu, const Device& device,
                           int tuning_slot, c10::function_ref<Problem()> problem) {
  const ScalarType dtype = arguments.a.scalar_type();
  if (dtype == at::kHalf && settings::allows_float16_sums()) {
    return "allow_fp16_accumulation is set, and the menu has no kernel with float16 sums";
  }
  if (has_timed_kernels(menu, device, input_dtype(arguments), precision_of(arguments, {}))) {
    return nullptr;
  }
  if (settings::forbids_split_k(dtype)) {
    return "split-K is forbidden, and routing only some shapes would change a row's bits";
  }
  const Problem described = problem();
  const Tuning* tuning = loaded_tuning(tuning_slot);
  if (wins_by_construction(described) || (tuning && tuning->find(described))) return nullptr;
  return "torch is likely faster on this GPU, and the shape is not tuned";
}

}  // namespace cutlass_ops
