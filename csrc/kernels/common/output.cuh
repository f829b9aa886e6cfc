// Turns sums into results, for any Output. T is the type of a and b; c and d hold T or Wide<T>.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/common/launch.h"

namespace cutlass_ops {

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T, int N>
struct alignas(sizeof(T) * N < kVectorBytes ? sizeof(T) * N : kVectorBytes) Vector {
  T values[N];

  __device__ void operator+=(const Vector other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += other.values[i];
  }
};

__host__ __device__ inline int64_t offset_of(const View& view, int64_t matrix, int64_t row,
                                             int64_t col) {
  return matrix * view.batch_stride + row * view.row_stride + col * view.col_stride;
}

template <class T>
__host__ __device__ T* address_of(const View& view, int64_t matrix, int64_t row, int64_t col) {
  return static_cast<T*>(view.data) + offset_of(view, matrix, row, col);
}

template <class To, class From, int N>
__device__ __forceinline__ Vector<To, N> convert(const Vector<From, N> from) {
  Vector<To, N> to;
#pragma unroll
  for (int i = 0; i < N; ++i) to.values[i] = To(from.values[i]);
  return to;
}

// Rounds two values to 16 bits each, in one instruction.
template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, f16>) {
    const __half2 packed = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(packed);
  } else {
    const __nv_bfloat162 packed = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(packed);
  }
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, f16>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

template <class T>
__device__ __forceinline__ bool holds_wide(const View& view) {
  return sizeof(T) > 2 || view.dtype == DType::f32;
}

template <class T, int N>
__device__ __forceinline__ Vector<Wide<T>, N> load_wide(const View& view, int64_t offset) {
  if (holds_wide<T>(view)) {
    return *reinterpret_cast<Vector<Wide<T>, N>*>(static_cast<Wide<T>*>(view.data) + offset);
  }
  return convert<Wide<T>>(*reinterpret_cast<Vector<T, N>*>(static_cast<T*>(view.data) + offset));
}

template <class T, int N>
__device__ __forceinline__ void store_wide(const View& view, int64_t offset,
                                           const Vector<Wide<T>, N>& values) {
  if (holds_wide<T>(view)) {
    *reinterpret_cast<Vector<Wide<T>, N>*>(static_cast<Wide<T>*>(view.data) + offset) = values;
  } else {
    *reinterpret_cast<Vector<T, N>*>(static_cast<T*>(view.data) + offset) = convert<T>(values);
  }
}

// Left to itself, the compiler fuses alpha's product into the sum in some kernels and beta's in
// others, and their last bits differ.
template <class Sum>
__device__ __forceinline__ Sum plus_c(Sum scaled, Sum beta, Sum c) {
  return fma(beta, c, scaled);
}

// Whether runs of so many elements of d, and of c, can move as vectors.
struct Vectorized {
  bool d, c;
};

inline Vectorized vectorizable(const Output& out, int elements) {
  return {rows_aligned(out.d, elements), rows_aligned(out.c, elements)};
}

// Writes N neighbours of a row as one vector.
template <class T, int N>
__device__ __forceinline__ void finish_vector(const Output& out, bool c_as_vector, int64_t matrix,
                                              int64_t row, int64_t col, Vector<Wide<T>, N> sums) {
#pragma unroll
  for (auto& sum : sums.values) sum *= Wide<T>(out.alpha);
  if (out.c.data) {
    const int64_t offset = offset_of(out.c, matrix, row, col);
    Vector<Wide<T>, N> c;
    if (c_as_vector) {
      c = load_wide<T, N>(out.c, offset);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        c.values[i] = load_wide<T, 1>(out.c, offset + i * out.c.col_stride).values[0];
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i)
      sums.values[i] = plus_c(sums.values[i], Wide<T>(out.beta), c.values[i]);
  }
  store_wide<T, N>(out.d, offset_of(out.d, matrix, row, col), sums);
}

template <class T>
__device__ __forceinline__ void finish(const Output& out, int64_t matrix, int64_t row, int64_t col,
                                       Wide<T> sum) {
  finish_vector<T, 1>(out, true, matrix, row, col, {{sum}});
}

// Writes those of N neighbours that lie left of column `cols`.
template <class T, int N>
__device__ __forceinline__ void finish_run(const Output& out, Vectorized vectorized, int64_t matrix,
                                           int64_t row, int64_t col, int64_t cols,
                                           const Vector<Wide<T>, N>& sums) {
  if (N > 1 && vectorized.d && col + N <= cols)
    return finish_vector<T, N>(out, vectorized.c, matrix, row, col, sums);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (col + i < cols) finish<T>(out, matrix, row, col + i, sums.values[i]);
  }
}

}  // namespace cutlass_ops
