// What the store driver asks of an epilogue functor, which maps registers to registers. Each result
// is finish(combine(sum, input)).
#pragma once

#include "core/types.h"

namespace cutlass_ops::sm90 {

// What the driver reads from c: nothing, a value for each column, or one for each element.
enum class Input { none, per_column, per_element };

// The plain product, and the defaults of every other functor.
struct Functor {
  static constexpr Input kInput = Input::none;
  // With two, combine() maps two inputs per element to two results. If there are none, finish()
  // takes a value from each half of the tile.
  static constexpr int kParts = 1;
  // Whether what combine() gives is a further output, for a call that keeps it.
  static constexpr bool kKeepsCombined = false;
  // Whether begin_rows() sees all of a lane's values of two rows, before finish_in_row() takes
  // each in place of finish(), and end_rows() follows.
  static constexpr bool kHasRowState = false;

  __device__ float combine(float sum, float /*input*/) const { return sum; }
  __device__ float finish(float combined) const { return combined; }
};

// Which of its two rows a lane's value lies in.
__device__ constexpr int half_of(int index) { return index / 2 % 2; }

template <Epilogue::Op kOp, Activation kActivation>
struct Activating;

}  // namespace cutlass_ops::sm90
