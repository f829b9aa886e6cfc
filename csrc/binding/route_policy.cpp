#include "binding/route_policy.h"

#include "binding/loaded_tuning.h"
#include "binding/settings.h"
#include "core/advantage.h"

namespace cutlass_ops {
namespace {

const char* reason_to_keep_scaled(const Problem& problem, const Device& device) {
  if (problem.span_of_k() != Scaling::block) return nullptr;
  if (problem.a_scaling.outer == Scaling::one && problem.b_scaling.outer == Scaling::one)
    return "torch is as fast or faster with 1x128 scales on both sides";
  // With so few rows, memory binds both sides. Our gain on larger ones is that of the widest tile.
  constexpr int kMostRowsOfDecoding = 64;
  const int64_t tiles = ceil_div(problem.m, kScaleBlock) * ceil_div(problem.n, kScaleBlock);
  return std::min(problem.m, problem.n) > kMostRowsOfDecoding && tiles <= device.sm_count
             ? "torch is faster with block scales when each SM has one 128x128 tile at most"
             : nullptr;
}

}  // namespace

const char* reason_to_keep(const Arguments& arguments, const Problem& problem, const Menu& menu,
                           const Device& device, int tuning_slot) {
  if (problem.is_scaled() && !menu.serves(problem, device))
    return "no 8-bit kernel of the menu runs this here";
  if (settings::is_batch_invariant()) return nullptr;
  if (problem.is_scaled()) return reason_to_keep_scaled(problem, device);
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
