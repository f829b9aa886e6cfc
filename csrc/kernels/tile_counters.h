// The counters from which wgmma kernels draw their tiles.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace cutlass_ops {

// A counter in device memory for the next kernel on `stream`, which finds it at zero and must leave
// it so. Null if none is free. The current device must be `device`.
uint32_t* tile_counter(int device, cudaStream_t stream);

// For tests.
int free_tile_counters(int device);

}  // namespace cutlass_ops
