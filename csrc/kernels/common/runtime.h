// The launch of a kernel through the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

#include "kernels/common/launch.h"

namespace cutlass_ops {

struct Grid {
  dim3 blocks, threads;
  int shared_bytes = 0;
  dim3 cluster = {1, 1, 1};
};

// A kernel of one parameter, set up on each device the first time that it runs there.
// It must call wait_for_earlier_kernels() before it touches global memory.
class DeviceFunction {
 public:
  template <class Params>
  DeviceFunction(void (*entry)(Params), int max_shared_bytes = 0)
      : entry_(reinterpret_cast<const void*>(entry)), max_shared_bytes_(max_shared_bytes) {}

  cudaError_t launch(const Grid& grid, const void* params, int device, cudaStream_t stream);

 private:
  enum class State : char { unprepared, plain, overlapping };
  static constexpr int kMaxDevices = 128;  // torch's device index is an int8

  const void* entry_;
  int max_shared_bytes_;
  std::atomic<State> states_[kMaxDevices] = {};
};

}  // namespace cutlass_ops
