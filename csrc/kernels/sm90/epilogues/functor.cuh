// What the store driver asks of an epilogue functor, which maps registers to registers. Each result
// is finish(combine(sum, input)).
#pragma once

namespace cutlass_ops::sm90 {

// What the driver reads from c: nothing, a value for each column, or one for each element.
enum class Input { none, per_column, per_element };

// The plain product, and the defaults of every other functor.
struct Functor {
  static constexpr Input kInput = Input::none;
  // Whether what combine() gives is a second output, for a call that keeps it.
  static constexpr bool kKeepsCombined = false;

  __device__ float combine(float sum, float /*input*/) const { return sum; }
  __device__ float finish(float combined) const { return combined; }
};

}  // namespace cutlass_ops::sm90
