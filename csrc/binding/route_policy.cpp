#include "binding/route_policy.h"

#include "binding/loaded_tuning.h"
#include "binding/settings.h"
#include "core/advantage.h"

namespace cutlass_ops {

const char* reason_to_keep(const Arguments& arguments, const Problem& problem, const Menu& menu,
                           const Device& device, int tuning_slot) {
  if (problem.is_scaled() && !menu.serves(problem, device))
    return "no 8-bit kernel of the menu runs this here";
  if (settings::is_batch_invariant()) return nullptr;
  if (problem.is_scaled()) {
    const bool in_strips = problem.span_of_k() == Scaling::block &&
                           problem.a_scaling.outer == Scaling::one &&
                           problem.b_scaling.outer == Scaling::one;
    return in_strips ? "torch is as fast or faster with 1x128 scales on both sides" : nullptr;
  }
  const ScalarType dtype = arguments.a.scalar_type();
  if (dtype == at::kHalf && settings::allows_float16_sums()) {
    return "allow_fp16_accumulation is set, and the menu has no kernel with float16 sums";
  }
  const bool timed = has_timed_kernels(menu, device, problem.dtype(), problem.precision);
  if (problem.is_grouped()) {
    return timed && size_of(problem.dtype()) == 2
               ? nullptr
               : "groups of this dtype have only the plain kernel on this GPU";
  }
  if (settings::forbids_split_k(dtype)) {
    return timed ? nullptr
                 : "split-K is forbidden, and routing only some shapes would change a row's bits";
  }
  const Tuning* tuning = loaded_tuning(tuning_slot);
  if (const auto entry = tuning ? tuning->find(problem) : std::nullopt) {
    return entry->torch_wins ? "torch was faster when this shape was tuned" : nullptr;
  }
  if (timed || wins_by_construction(problem)) return nullptr;
  return "torch is likely faster on this GPU, and the shape is not tuned";
}

}  // namespace cutlass_ops
