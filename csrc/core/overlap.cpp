#include "core/overlap.h"

#include <algorithm>
#include <functional>
#include <map>

namespace cutlass_ops {
namespace {

// Each stride in bytes, widest first, and the most steps that may be taken along it.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

constexpr int kSearchLimit = 1 << 16;

bool is_empty(const Strided& tensor) {
  return std::count(tensor.sizes, tensor.sizes + tensor.rank, 0) > 0;
}

int64_t last_byte(const Strided& tensor) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    elements += (tensor.sizes[dim] - 1) * tensor.strides[dim];
  }
  return elements * size_of(tensor.dtype) - 1;
}

void add_steps(Steps& steps, const Strided& tensor) {
  const int size = size_of(tensor.dtype);
  steps[1] += size - 1;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.strides[dim] > 0) steps[tensor.strides[dim] * size] += tensor.sizes[dim] - 1;
  }
}

// Whether the steps from `next` on, which cover `reach` bytes in all, add up to `distance`.
bool can_travel(Steps::const_iterator next, int64_t reach, int64_t distance, int& budget) {
  if (distance == 0 || --budget < 0) return true;
  const auto [stride, most] = *next++;
  reach -= stride * most;
  const int64_t fewest = ceil_div(std::max<int64_t>(distance - reach, 0), stride);
  for (int64_t count = std::min(most, distance / stride); count >= fewest; --count) {
    if (can_travel(next, reach, distance - count * stride, budget)) return true;
  }
  return false;
}

}  // namespace

bool may_overlap(const Strided& first, const Strided& second) {
  if (is_empty(first) || is_empty(second)) return false;
  // Walking forward in `first` and backward from the end of `second`, the two must meet.
  const int64_t reach = last_byte(first) + last_byte(second);
  const int64_t distance = int64_t(second.address - first.address) + last_byte(second);
  if (distance < 0 || distance > reach) return false;
  Steps steps;
  add_steps(steps, first);
  add_steps(steps, second);
  int budget = kSearchLimit;
  return can_travel(steps.begin(), reach, distance, budget);
}

bool may_overlap_itself(const Strided& tensor) {
  if (is_empty(tensor)) return false;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    int64_t finer_reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        finer_reach += (tensor.sizes[other] - 1) * tensor.strides[other];
      }
    }
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] <= finer_reach) return true;
  }
  return false;
}

}  // namespace cutlass_ops
