// Where the menu is expected to match or beat cuBLAS, and so which calls routing takes.
#pragma once

#include "core/kernel.h"

namespace cutlass_ops {

// Whether the kernels that such a problem gets have been timed against cuBLAS on such a GPU.
bool has_timed_kernels(const Menu& menu, const Device& device, DType dtype, Precision precision);

// Whether cuBLAS's kernels fit the problem so badly that ours win on any GPU.
bool wins_by_construction(const Problem& problem);

// Of timed kernels: whether the problem is of a kind whose shapes do not lose to cuBLAS. In the
// other kinds most shapes win too, but no estimate is fine enough to tell which.
bool wins_where_timed(const Problem& problem, const Device& device);

}  // namespace cutlass_ops
