// A weight of 4-bit codes, as bitsandbytes stores it.
#pragma once

#include "core/block_limits.h"
#include "kernels/common/launch.h"

namespace cutlass_ops {

// Value i is levels[code i] * scale[i / block], and a byte's high half is the first of its codes.
// The scales are float32, or else codes of 8 bits themselves:
// scale j = scale_levels[code j] * outer_scales[j / kScalesInOuterBlock] + offset.
struct Dequantization {
  const uint8_t* codes;  // on a multiple of 4 bytes
  const float* levels;
  const void* scales;
  const float *scale_levels, *outer_scales, *offset;
  int block_log2;  // a block has 8 values or more
  int64_t count;   // a multiple of 8
  View d;          // 16-bit and contiguous
};

cudaError_t dequantize(const Dequantization& job, int device, cudaStream_t stream);

}  // namespace cutlass_ops
