// What sets the arguments of an 8-bit product apart.
#pragma once

#include "binding/call/arguments.h"
#include "kernels/common/extras.h"

namespace cutlass_ops {

// Checks all of them.
c10::SymDimVector scaled_shape(const Arguments& arguments);

// A checked scale of a or of b, with M or N and then K. That of b may have its groups before those.
class ScaleMatrix {
 public:
  static ScaleMatrix of_a(const Arguments& arguments);
  static ScaleMatrix of_b(const Arguments& arguments);

  Scaling scaling() const { return scaling_; }
  Scales in_memory() const;
  // With a row for each row of the operand, or one for all. Columns are as they were.
  Tensor by_rows() const;
  // The same, and with a column for each value of K, or one for all.
  Tensor by_values() const;

 private:
  ScaleMatrix(const OptionalTensor& scale, const Tensor& operand, int outer_dim, bool marked);

  const OptionalTensor& scale_;
  int outer_dim_, k_dim_;  // from the end
  int64_t outer_, k_;
  Scaling scaling_;
};

}  // namespace cutlass_ops
