// Whether a launch may overlap the end of the kernel before it. See pdl.cuh.
#pragma once

#include <atomic>

namespace cutlass_ops {

inline std::atomic<bool> allows_dependent_launch = true;

}  // namespace cutlass_ops
