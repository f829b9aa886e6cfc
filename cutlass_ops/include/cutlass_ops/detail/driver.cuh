// The driver's functions, looked up at run time: linking libcuda would break import on a machine
// with no driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace cutlass_ops::detail {

// As CUDA version `since` has it, such as 12040. Null if the driver is older.
inline void* driver_function(const char* name, [[maybe_unused]] int since) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion(name, &function, since, cudaEnableDefault);
#else
  const cudaError_t error = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  if (error == cudaSuccess) return function;
  // Or the next launch that is checked, anyone's, would report it.
  cudaGetLastError();
  return nullptr;
}

}  // namespace cutlass_ops::detail

#define CUTLASS_OPS_DRIVER(name, since) \
  reinterpret_cast<decltype(&name)>(::cutlass_ops::detail::driver_function(#name, since))
