#include "binding/routing/policy.h"

#include "binding/call/backends.h"
#include "binding/call/loaded_tuning.h"
#include "binding/call/settings.h"
#include "core/advantage.h"

namespace cutlass_ops {
namespace {

// Under it, an FP8 kernel's start and end weigh more than our gain in the main loop.
constexpr int kLongK = 4096;

int64_t tiles_of(const Problem& problem, int m, int n) {
  return ceil_div(problem.m, m) * ceil_div(problem.n, n);
}

// Our gain on a large FP8 product is that of a tile twice as wide as torch's 128x128, and a last
// wave that is half empty takes it away. With tensor scales torch has a tile for any result.
bool suits_wide_tiles(const Problem& problem, bool tensor_scales, const Device& device) {
  constexpr int kSide = kScaleBlock;
  const double least_fill = tensor_scales ? 0.96 : 0.93;
  const int64_t tiles =
      std::max(tiles_of(problem, kSide, 2 * kSide), tiles_of(problem, 2 * kSide, kSide));
  const int64_t our_waves = ceil_div(tiles, device.sm_count);
  const double their_waves = tensor_scales
                                 ? double(problem.m) * problem.n / (kSide * kSide * device.sm_count)
                                 : ceil_div(tiles_of(problem, kSide, kSide), device.sm_count);
  return their_waves >= least_fill * 2 * our_waves && (our_waves > 1 || problem.k >= kLongK);
}

const char* reason_to_keep_fp8(const Problem& problem, bool fast_sums, const Device& device) {
  constexpr int kMostRowsOfDecoding = 64, kLeastRowsForTensorScales = 2048;
  const auto both_span = [&](Scaling::Span span) {
    return problem.a_scaling.outer == span && problem.b_scaling.outer == span;
  };
  if (problem.is_grouped()) return nullptr;
  const bool block_scales = problem.span_of_k() == Scaling::block;
  const bool tensor_scales = !block_scales && both_span(Scaling::all);
  const int64_t rows = std::min(problem.m, problem.n);
  // Except with tensor scales, torch has no kernel that fills the GPU with so few tiles.
  const int most_tiles = device.sm_count / (block_scales && problem.k < kLongK ? 4 : 2);
  const bool is_small = tiles_of(problem, kScaleBlock, kScaleBlock) <= most_tiles ||
                        (rows <= kMostRowsOfDecoding && !block_scales);
  if (block_scales) {
    if (both_span(Scaling::one))
      return "torch is as fast or faster with 1x128 scales on both sides";
  } else if (fast_sums && (tensor_scales || !is_small)) {
    return "torch is as fast or faster with fast sums";
  } else if (tensor_scales && rows < kLeastRowsForTensorScales) {
    return "torch is as fast or faster with tensor scales when M or N is under 2048";
  }
  return is_small || suits_wide_tiles(problem, tensor_scales, device)
             ? nullptr
             : "torch is as fast or faster unless 128x256 tiles make long, full waves";
}

// Tensor cores round each step of a sum toward zero, so the error grows with the length of a slice
// of K, and a float32 result has the bits to show it. cuBLAS leaves K whole only on aligned
// products with tiles enough for several waves.
bool may_sum_less_exactly(const Problem& problem, const Device& device) {
  constexpr double kLeastResultsPerSm = 3 * 128 * 256;
  const bool is_large =
      double(problem.batch) * problem.m * problem.n >= kLeastResultsPerSm * device.sm_count;
  return problem.widens_result() && !(is_large && problem.is_aligned());
}

// torch would not keep off reserved SMs, and cuBLAS fails in some green contexts. `index` is
// negative for a GPU that is not there.
bool has_only_a_share(const Device& whole, int index) {
  return settings::sms_to_leave_free() || (index >= 0 && &cuda::current_share(index) != &whole);
}

}  // namespace

const char* reason_to_keep(const Arguments& arguments, const Problem& problem, const Menu& menu,
                           const Device& device, int tuning_slot) {
  if (problem.is_scaled() && !menu.serves(problem, device))
    return "no 8-bit kernel of the menu runs this here";
  if (settings::is_batch_invariant()) return nullptr;
  if (problem.dtype() == DType::e4m3)
    return reason_to_keep_fp8(problem, arguments.scaled->fast_sums, device);
  if (problem.is_scaled()) return nullptr;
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
  if (may_sum_less_exactly(problem, device))
    return "torch may sum a float32 result of 16-bit operands more exactly";
  const Tuning* tuning = loaded_tuning(tuning_slot);
  if (const auto entry = tuning ? tuning->find(problem) : std::nullopt) {
    return entry->torch_wins ? "torch was faster when this shape was tuned" : nullptr;
  }
  if (timed) {
    if (wins_where_timed(problem, device) || has_only_a_share(device, tuning_slot)) return nullptr;
    return "torch can be faster on this kind of product, and the shape is not tuned";
  }
  if (wins_by_construction(problem)) return nullptr;
  return "torch is likely faster on this GPU, and the shape is not tuned";
}

}  // namespace cutlass_ops
