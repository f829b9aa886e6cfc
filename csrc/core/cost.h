// How long a plan takes: waves of tiles, bytes and launches.
#pragma once

#include "core/plan.h"

namespace cutlass_ops {

// `problem` is the one that the kernel sees.
double estimate_microseconds(const Plan& plan, const Problem& problem, const Device& device);

struct Usage {
  double tile_share;  // of the tiles' elements, that lie inside the result
  double sm_share;    // of the SMs' turns, that have a tile
  const char* limit;  // what takes longest
};

Usage usage_of(const Plan& plan, const Problem& problem, const Device& device);

// Of a call that is not fused, and whose first product takes so long.
double unfused_microseconds(double product, const Problem& problem, const Device& device);

// What no plan can beat, in microseconds: the fewest bytes at the memory's rate, and the math at
// the datasheet's.
struct Floor {
  double memory, math;

  double longer() const { return memory > math ? memory : math; }
};

Floor floor_of(const Problem& problem, const Device& device);

}  // namespace cutlass_ops
