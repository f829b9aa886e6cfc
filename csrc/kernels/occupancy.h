// How much of a GPU a launch can fill.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

namespace cutlass_ops {

// The SMs of the whole GPU that clusters of this size reach when each block takes a whole SM's
// shared memory. The caller's context has no bearing on it.
int clustered_sms(int device, int cluster_size, int sm_count, int shared_bytes);

struct SmShare {
  int sm_count, largest_cluster;
};

// What a green context leaves this stream. Nothing if it has the whole GPU.
std::optional<SmShare> green_share(cudaStream_t stream);

}  // namespace cutlass_ops
