// Where the menu is expected to match or beat cuBLAS, and so which calls routing takes.
#pragma once

#include "core/kernel.h"

namespace cutlass_ops {

// Whether the kernels that such a problem gets have been timed against cuBLAS on such a GPU.
bool has_timed_kernels(const Menu& menu, const Device& device, DType dtype, Precision precision);

// Whether cuBLAS's kernels fit the problem so badly that ours win on any GPU.
bool wins_by_construction(const Problem& problem);

// Of timed kernels: a reason if the problem is of a kind on which some shapes lose to cuBLAS by
// over 3%, though others win. No estimate is fine enough to tell those apart.
const char* kind_that_can_lose(const Problem& problem, const Device& device);

}  // namespace cutlass_ops
