// A product whose M or K ends early, at a bound that only the device knows.
//
// Rows of the result past the bound in M may stay unwritten. Along K, b is zero from the bound
// on, and a is finite up to the next multiple of kBoundStep. With a bound of 0,
// nothing need be written.
#pragma once

#include <cstdint>

namespace cutlass_ops {

enum class Bounded { no, in_m, in_k };

constexpr int kBoundStep = 128;

// How many slices of K, up to `most`, fill the last wave best. Each further one must gain 3%.
// A division of floats would be a call, which costs the whole kernel its uniform registers.
constexpr int slices_to_fill(uint32_t tiles, uint32_t clusters, int most) {
  int best = 1;
  float best_waves = (tiles + clusters - 1) / clusters;
  for (int slices = 2; slices <= most; ++slices) {
    const float waves = (tiles * slices + clusters - 1) / clusters;
    if (waves * best * (1 + 0.03f * (slices - best)) < best_waves * slices)
      best = slices, best_waves = waves;
  }
  return best;
}

}  // namespace cutlass_ops
