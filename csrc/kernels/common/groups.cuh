// Reads the offsets of a grouped product, on the device.
#pragma once

#include "cutlass/fast_math.h"
#include "kernels/common/launch.h"

namespace cutlass_ops {

// Work is counted in units. A group in M has one for each `span` rows, and one more group has the
// rows past the last offset. A group in K is one unit.
struct Groups {
  Groups() = default;
  Groups(const Launch& launch, int span)
      : offsets(launch.extras.offsets),
        count(launch.batch),
        extent(launch.grouped == Grouped::in_m ? launch.m : launch.k),
        span(span) {}

  int64_t most_units_in_m() const { return extent / span.divisor + std::min(count, extent) + 1; }

  const int32_t* offsets = nullptr;
  int count = 0, extent = 0;
  cutlass::FastDivmod span;
};

// Past the last group, it has no units, and `first_unit` counts all.
struct Group {
  int index, begin, end;
  uint32_t first_unit, units;
};

// By a whole warp, whose lanes hold 32 groups at a time. An end is raised to the one before it and
// cut to the extent, so that no offsets lead outside the tensors.
class GroupWalk {
 public:
  __device__ GroupWalk(const Groups& groups, Grouped grouped)
      : groups_(groups), in_m_(grouped == Grouped::in_m) {}

  // It only walks forward.
  __device__ Group find(uint32_t unit) {
    uint32_t holders;
    while (!(holders = __ballot_sync(~0u, unit < units_end_))) {
      if (first_ + 32 > groups_.count) return {0, 0, 0, of_lane(units_end_, 31), 0};
      advance();
    }
    const int lane = __ffs(holders) - 1, begin = of_lane(begin_, lane), end = of_lane(end_, lane);
    const uint32_t units = units_of(first_ + lane, end - begin);
    return {first_ + lane, begin, end, of_lane(units_end_, lane) - units, units};
  }

 private:
  template <class T>
  __device__ static T of_lane(T value, int lane) {
    return __shfl_sync(~0u, value, lane);
  }

  template <class T, class Merge>
  __device__ static T scan(T value, Merge merge) {
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) {
      const T lower = __shfl_up_sync(~0u, value, gap);
      if (threadIdx.x % 32 >= gap) value = merge(value, lower);
    }
    return value;
  }

  __device__ uint32_t units_of(int group, int size) const {
    return in_m_ ? groups_.span.div(size + groups_.span.divisor - 1) : group < groups_.count;
  }

  __device__ void advance() {
    first_ += 32;
    const int lane = threadIdx.x % 32, group = first_ + lane, before = of_lane(end_, 31);
    const int offset = group < groups_.count ? __ldcg(groups_.offsets + group) : groups_.extent;
    end_ = scan(max(before, min(offset, groups_.extent)), [](int x, int y) { return max(x, y); });
    begin_ = __shfl_up_sync(~0u, end_, 1);
    if (lane == 0) begin_ = before;
    units_end_ = of_lane(units_end_, 31) +
                 scan(units_of(group, end_ - begin_), [](uint32_t x, uint32_t y) { return x + y; });
  }

  const Groups& groups_;
  const bool in_m_;
  int first_ = -32, begin_ = 0, end_ = 0;
  uint32_t units_end_ = 0;
};

}  // namespace cutlass_ops
