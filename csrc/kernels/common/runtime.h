// The calls into the CUDA runtime and driver that launchers share.
#pragma once

#include <cuda.h>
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

// What TMA moves at a time. Rows of 32, 64 or 128 bytes are swizzled over their length.
struct Box {
  int rows, row_bytes;
  bool as_tf32 = false;  // rounds float32 on the way
};

// Describes a view with contiguous rows to TMA. One with no batch stride serves every matrix.
cudaError_t encode_tensor_map(CUtensorMap& map, const View& view, int64_t batch, int64_t rows,
                              int64_t cols, Box box);

}  // namespace cutlass_ops
