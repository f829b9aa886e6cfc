// The counters from which wgmma kernels draw their tiles.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace cutlass_ops {

// A counter in device memory for the kernel that is launched on `stream` while this object lives.
// The kernel finds it at zero and must leave it so. The current device must be `device`.
class TileCounter {
 public:
  TileCounter(int device, cudaStream_t stream);
  TileCounter(const TileCounter&) = delete;
  ~TileCounter();

  // Null if none is free.
  uint32_t* get() const { return counter_; }

 private:
  const int device_;
  const cudaStream_t stream_;
  uint32_t* counter_ = nullptr;
  bool is_loan_ = false;
};

// For tests.
int free_tile_counters(int device);

}  // namespace cutlass_ops
