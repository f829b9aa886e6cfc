// What sets the arguments of a grouped product apart. Its c is a bias for each group.
#pragma once

#include "binding/call/arguments.h"

namespace cutlass_ops {

inline Grouped grouped_of(const Arguments& arguments) {
  return arguments.b.dim() == 3 ? Grouped::in_m : Grouped::in_k;
}

// Checks all but the dtypes of a, b and c.
c10::SymDimVector grouped_shape(const Arguments& arguments);

// As a batch with a matrix for each group.
Problem describe_groups(const Arguments& arguments, const Strided& a, const Strided& b,
                        std::optional<Strided> c, Strided d);

}  // namespace cutlass_ops
