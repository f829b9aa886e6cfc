// Describes matrices to TMA, on the host.
#pragma once

#include <cstdint>

#include "cutlass_ops/detail/driver.cuh"

namespace cutlass_ops::detail {

// A batch with contiguous rows. Strides are in elements. With no batch stride, one serves them all.
struct RowMajor {
  const void* data;
  int element_bytes;
  int64_t batch, rows, cols, batch_stride, row_stride;
  uint64_t outer_extent = 0, outer_stride_bytes = 0;  // of a fourth dimension, if it has one
};

// What TMA moves at a time. Rows of 32, 64 or 128 bytes are swizzled over their length.
struct Box {
  int rows, row_bytes;
  bool as_tf32 = false;   // rounds float32 on the way
  bool is_added = false;  // float32 that is added to what is there
};

inline cudaError_t encode_tensor_map(CUtensorMap& map, const RowMajor& view, Box box) {
  static const auto encode = CUTLASS_OPS_DRIVER(cuTensorMapEncodeTiled, 12000);
  if (!encode) return cudaErrorCallRequiresNewerDriver;

  const int size = view.element_bytes;
  const cuuint64_t extents[] = {cuuint64_t(view.cols), cuuint64_t(view.rows),
                                cuuint64_t(view.batch), view.outer_extent};
  // Each is a multiple of 16 under 2^40, as cuda.h demands. Its example also nests them, which a
  // broadcast or permuted batch cannot; CUTLASS's own kernels rely on such strides too.
  cuuint64_t strides[] = {cuuint64_t(view.row_stride * size), cuuint64_t(view.batch_stride * size),
                          view.outer_stride_bytes};
  // Along an extent of 1 any stride serves, so it is the nested one.
  constexpr cuuint64_t kMostStride = (cuuint64_t{1} << 40) - 16;
  for (int dim = 0; dim < 3; ++dim) {
    if (extents[dim + 1] != 1) continue;
    const cuuint64_t nested = dim ? strides[dim - 1] * extents[dim] : (view.cols * size + 15) & -16;
    strides[dim] = nested < kMostStride ? nested : kMostStride;
  }
  const cuuint32_t sizes[] = {cuuint32_t(box.row_bytes / size), cuuint32_t(box.rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const auto type = size == 1      ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : size == 2    ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                    : box.as_tf32  ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                    : box.is_added ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = box.row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box.row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                             : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto attempt = [&] {
    return encode(&map, type, view.outer_extent ? 4 : 3, const_cast<void*>(view.data), extents,
                  strides, sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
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

}  // namespace cutlass_ops::detail
