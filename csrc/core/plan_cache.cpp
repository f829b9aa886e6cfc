#include "core/plan_cache.h"

namespace cutlass_ops {
namespace {

constexpr size_t kCapacity = 1 << 16;

}  // namespace

const Plan& PlanCache::select(const Problem& problem, const Device& device,
                              const Request& request) {
  const Key key{problem, &device, request, request.tuning ? request.tuning->serial : 0};
  if (const auto known = plans_.find(key); known != plans_.end()) return known->second;
  if (plans_.size() == kCapacity) forget_one();
  return plans_.emplace(key, cutlass_ops::select(menu_, problem, device, request)).first->second;
}

// At random: by age, shapes that come round in turn would each be forgotten just before their turn.
void PlanCache::forget_one() {
  size_t bucket;
  do {
    bucket = random_() % plans_.bucket_count();
  } while (plans_.bucket_size(bucket) == 0);
  plans_.erase(plans_.find(plans_.begin(bucket)->first));
}

bool PlanCache::Key::operator==(const Key& other) const {
  return problem == other.problem && device == other.device &&
         request.kernel == other.request.kernel && request.slices == other.request.slices &&
         request.whole_k == other.request.whole_k && tuning == other.tuning;
}

size_t PlanCache::Hash::operator()(const Key& key) const {
  const Problem& p = key.problem;
  size_t hash = reinterpret_cast<size_t>(key.request.kernel);
  for (const int64_t field : {p.batch, p.m, p.n, p.k, p.a.row_stride, p.b.row_stride}) {
    hash = hash * 1000003 + field;
  }
  return hash;
}

}  // namespace cutlass_ops
