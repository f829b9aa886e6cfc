// What some calls read and write besides a, b, c and d.
#pragma once

#include <cstdint>

namespace cutlass_ops {

// Value i along M of a, or along N of b, has the scale at (i >> shift) * stride + block * k_stride
// in each block of K. Each group in M has its own of b, `group_stride` apart.
struct Scales {
  const float* data = nullptr;
  int64_t stride = 0, k_stride = 0;
  int shift = 0;
  int64_t group_stride = 0;
  bool marked = false;  // as in core/problem.h
};

struct Fused;

struct Extras {
  const Fused* fused = nullptr;        // if there are segments or an epilogue
  const int32_t* offsets = nullptr;    // where each group ends
  const int32_t* rows_of_a = nullptr;  // for each row of d, if they are gathered
  const int32_t* bound = nullptr;      // of core/bound.h
  Scales a_scales, b_scales;
  bool fast_sums = false;
  bool discards_result = false;  // whether a plan with TILE outputs stores only those
  bool adds_in_place = false;    // whether the result is added to d, by a plan that can
};

}  // namespace cutlass_ops
