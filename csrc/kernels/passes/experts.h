// The passes around the products of experts. A slot is one of a token's choices, and sorting gives
// it a place.
#pragma once

#include "kernels/common/launch.h"

namespace cutlass_ops {

// A stable sort of the slots by expert. Each expert's places are padded to a multiple of `step`.
// Slots with no expert follow all others, or with padding have no place.
struct SlotSort {
  static constexpr int kMostExperts = 4095;
  const int64_t* ids;
  int count, top, experts, step;
  int32_t* offsets;         // where each expert's places end
  int32_t* places;          // of each slot, or -1 if it has no expert
  int32_t *slots, *tokens;  // in each place. Padding has the slot 0 and the token -1
  int all_places;
  int32_t* scratch;  // of `experts + 1` for each block

  int blocks() const { return count <= 1024 ? 1 : count < 128 * 512 ? ceil_div(count, 512) : 128; }
};

cudaError_t sort_slots(const SlotSort& job, int device, cudaStream_t stream);

// For each slot, the dot product of two 16-bit rows of whole vectors, or 0 if it has no place.
struct SlotDots {
  View left, right;  // with a row for each place
  int top;           // if it is not 0, `left` has one for each token instead
  const int32_t* places;
  int64_t count;
  int cols;
  float* dots;
};

cudaError_t slot_dots(const SlotDots& job, int device, cudaStream_t stream);

}  // namespace cutlass_ops
