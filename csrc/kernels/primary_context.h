// A green context sees only its share of the GPU, and may be destroyed.
#pragma once

#include <cuda_runtime_api.h>

#include <thread>

namespace cutlass_ops {

// A new thread has the device's primary context, whichever is current here.
template <class Work>
void in_primary_context(int device, Work work) {
  std::thread([&] {
    if (cudaSetDevice(device) == cudaSuccess) work();
  }).join();
}

}  // namespace cutlass_ops
