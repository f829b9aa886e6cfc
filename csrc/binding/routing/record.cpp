#include "binding/routing/record.h"

#include <mutex>

namespace cutlass_ops {
namespace {

// Shapes that keep changing must not make the record grow without end.
constexpr size_t kMaxRoutes = 1 << 16;

std::mutex mutex;
// Apart, so that neither crowds the other out.
std::map<Route, Count> ours, torchs;

}  // namespace

Route route_of(const char* op, const Arguments& arguments, const Kernel* kernel,
               const char* reason) {
  const Tensor &a = arguments.a, &b = arguments.b;
  const int64_t batch = arguments.offsets ? arguments.offsets->numel()
                        : a.dim() == 3    ? a.size(0)
                                          : 1;
  return {op, a.scalar_type(), batch, a.size(-2), b.size(-1), a.size(-1), kernel, reason};
}

void count(const Route& route, const std::optional<Problem>& problem) {
  auto& record = std::get<const Kernel*>(route) ? ours : torchs;
  const bool tunable = problem && has_product(*problem) && is_tunable(*problem);
  const auto key = tunable ? std::optional(key_of(*problem)) : std::nullopt;
  const std::lock_guard lock(mutex);
  if (record.size() == kMaxRoutes && !record.count(route)) return;
  auto& [calls, problems] = record[route];
  ++calls;
  if (!key) return;
  const auto known = std::find_if(problems.begin(), problems.end(),
                                  [&](const auto& own) { return own.first == key; });
  ++(known == problems.end() ? problems.emplace_back(*key, 0) : *known).second;
}

std::map<Route, Count> counted_routes(bool clear) {
  const std::lock_guard lock(mutex);
  std::map<Route, Count> all = ours;
  all.insert(torchs.begin(), torchs.end());
  if (clear) ours.clear(), torchs.clear();
  return all;
}

}  // namespace cutlass_ops
