#include "kernels/common/runtime.h"

#include "kernels/common/dependent_launch.h"

namespace cutlass_ops {

cudaError_t DeviceFunction::launch(const Grid& grid, const void* params, int device,
                                   cudaStream_t stream) {
  State state = states_[device].load(std::memory_order_acquire);
  if (state == State::unprepared) {
    cudaFuncAttributes compiled;
    if (auto error = cudaFuncGetAttributes(&compiled, entry_)) return error;
    if (auto error = cudaFuncSetAttribute(entry_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          max_shared_bytes_)) {
      return error;
    }
    // Code compiled for an older GPU has no instruction to wait with, whatever runs it.
    state = compiled.ptxVersion >= 90 ? State::overlapping : State::plain;
    states_[device].store(state, std::memory_order_release);
  }

  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (state == State::overlapping && allows_dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster.x * grid.cluster.y * grid.cluster.z > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster.x, grid.cluster.y, grid.cluster.z};
  }
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, size_t(grid.shared_bytes),
                                  stream,      attributes,   count};
  void* arguments[] = {const_cast<void*>(params)};
  return cudaLaunchKernelExC(&config, entry_, arguments);
}

}  // namespace cutlass_ops
