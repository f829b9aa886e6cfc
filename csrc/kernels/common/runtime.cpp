#include "kernels/common/runtime.h"

#include "kernels/driver.h"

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
  if (state == State::overlapping) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster.x * grid.cluster.y > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster.x, grid.cluster.y, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, size_t(grid.shared_bytes),
                                  stream,      attributes,   count};
  void* arguments[] = {const_cast<void*>(params)};
  return cudaLaunchKernelExC(&config, entry_, arguments);
}

cudaError_t encode_tensor_map(CUtensorMap& map, const View& view, int64_t batch, int64_t rows,
                              int64_t cols, Box box) {
  static const auto encode = CUTLASS_OPS_DRIVER(cuTensorMapEncodeTiled, 12000);
  if (!encode) return cudaErrorCallRequiresNewerDriver;

  const int size = size_of(view.dtype);
  const cuuint64_t extents[] = {cuuint64_t(cols), cuuint64_t(rows), cuuint64_t(batch)};
  // A broadcast batch has a stride of 0, which Hopper takes though cuda.h asks for nested strides.
  const cuuint64_t strides[] = {cuuint64_t(view.row_stride * size),
                                cuuint64_t(view.batch_stride * size)};
  const cuuint32_t sizes[] = {cuuint32_t(box.row_bytes / size), cuuint32_t(box.rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const auto type = size == 2     ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                    : box.as_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                  : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = box.row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box.row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                             : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto attempt = [&] {
    return encode(&map, type, 3, view.data, extents, strides, sizes, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  // A new thread has no context. Binding one on every call would replace a caller's own.
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    int device;
    if (auto error = cudaGetDevice(&device)) return error;
    if (auto error = cudaSetDevice(device)) return error;
    result = attempt();
  }
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace cutlass_ops
