// Whether strided views share memory. Interleaved views, such as two column ranges, do not.
#pragma once

#include "core/problem.h"

namespace cutlass_ops {

// Both answer true for layouts too tangled to settle quickly.
bool may_overlap(const Strided& first, const Strided& second);
bool may_overlap_itself(const Strided& tensor);

}  // namespace cutlass_ops
