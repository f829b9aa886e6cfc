// What the passes that quantize share: runs of eight values, their scale, and their 8-bit form.
// cutlass_ops/_ops/quantize.py has the same steps in ATen, and the two must give the same bits.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "kernels/common/lanes.cuh"
#include "kernels/common/output.cuh"

namespace cutlass_ops::quantizing {

constexpr int kRun = 8;
using Floats = Vector<float, kRun>;

// These order as the magnitudes do, with NaN as the largest.
__device__ inline uint32_t magnitude_bits(float value) {
  return __float_as_uint(value) & 0x7fffffff;
}

__device__ inline uint32_t largest_in_warp(uint32_t own) {
  return across_lanes<32>(own, [](uint32_t x, uint32_t y) { return max(x, y); });
}

__device__ inline float scale_for(uint32_t largest, DType dtype) {
  const float most = dtype == DType::e4m3 ? 448 : dtype == DType::e5m2 ? 57344 : 127;
  const float scale = __fdiv_rn(__uint_as_float(largest), most);
  return scale < FLT_MIN ? FLT_MIN : scale;
}

template <__nv_fp8_interpretation_t kFormat>
__device__ __forceinline__ uint2 as_fp8(const Floats& floats) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({floats.values[i], floats.values[i + 1]}, __NV_SATFINITE,
                                    kFormat);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// Older GPUs convert in software, which is too long to inline.
#if __CUDA_ARCH__ >= 890
__forceinline__
#else
__noinline__
#endif
    static __device__ uint2 narrowed(Floats floats, float inverse, DType dtype) {
#pragma unroll
  for (float& value : floats.values) value *= inverse;
  if (dtype == DType::e4m3) return as_fp8<__NV_E4M3>(floats);
  if (dtype == DType::e5m2) return as_fp8<__NV_E5M2>(floats);
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    words[i / 4] |= (min(max(__float2int_rn(floats.values[i]), -127), 127) & 0xff) << i % 4 * 8;
  }
  return {words[0], words[1]};
}

// Values as words, or the compiler gives each 16-bit one a register of its own.
template <class T>
struct Run {
  static constexpr int kWords = kRun * sizeof(T) / 4;
  Vector<uint32_t, kWords> words;

  __device__ __forceinline__ static Run of(const Floats& floats) {
    Run run;
    if constexpr (sizeof(T) == 4) {
      memcpy(&run, &floats, sizeof(run));
    } else {
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i)
        run.words.values[i] = pack<T>(floats.values[2 * i], floats.values[2 * i + 1]);
    }
    return run;
  }

  __device__ __forceinline__ Floats floats() const {
    Vector<T, kRun> values;
    memcpy(&values, &words, sizeof(words));
    return convert<float>(values);
  }
};

// As `magnitude_bits`, for the one or two values of a word at once.
template <class T>
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t largest, uint32_t word) {
  return sizeof(T) == 2 ? __vmaxu2(largest, word & 0x7fff7fff) : max(largest, word & 0x7fffffff);
}

template <class T>
__device__ __forceinline__ Run<T> run_at(const void* data, int64_t offset) {
  return *reinterpret_cast<const Run<T>*>(static_cast<const T*>(data) + offset);
}

}  // namespace cutlass_ops::quantizing
