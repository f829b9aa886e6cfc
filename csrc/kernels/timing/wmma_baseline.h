// A deliberately naive kernel for the benchmark. gemm never chooses it.
#pragma once

#include "kernels/common/launch.h"

namespace cutlass_ops {

// One warp for each 16 x 16 tile, reading straight from global memory. a and b are column-major
// float16; c and d are row-major, and their dtype is also that of the sums. Extents are multiples
// of 16.
cudaError_t wmma_baseline(const Launch& launch);

}  // namespace cutlass_ops
