// Stands in for a collective in the benchmark: a kernel that keeps some SMs and does nothing.
#pragma once

#include <cuda_runtime_api.h>

namespace cutlass_ops {

struct Hold {
  int* signals;  // the blocks end once [0] is set, and each that saw it counts itself in [1]
  long long most_cycles;  // so that a host which dies meanwhile does not leave the GPU hung
};

// `shared_bytes` must be over half of an SM's, so that no two blocks share one.
cudaError_t hold_sms(int count, int shared_bytes, const Hold& hold, cudaStream_t stream);

}  // namespace cutlass_ops
