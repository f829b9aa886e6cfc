// Eight neighbouring values of a tensor that is float32 or 16-bit.
#pragma once

#include <initializer_list>

#include "kernels/common/output.cuh"

namespace cutlass_ops {

constexpr int kRunLength = 8;
using Floats = Vector<float, kRunLength>;

// What a kernel knows of a tensor's dtype. `either` costs it registers and branches.
enum class Bits { narrow, wide, either };

// As they were loaded. A thread widens them later, so that all its loads are in flight together.
template <class T, Bits kBits>
struct Run {
  static constexpr int kWords = kBits == Bits::narrow ? 1 : 2;
  uint4 words[kWords] = {};

  __device__ static bool is_wide(DType dtype) {
    return kBits == Bits::either ? dtype == DType::f32 : kBits == Bits::wide;
  }

  template <class AnyView>
  __device__ __forceinline__ void load(const AnyView& view, int64_t offset) {
    const auto* from = reinterpret_cast<const uint4*>(static_cast<T*>(view.data) +
                                                      (offset << is_wide(view.dtype)));
    words[0] = from[0];
    if (is_wide(view.dtype)) words[kWords - 1] = from[1];
  }

  template <class AnyView>
  __device__ __forceinline__ Floats widened(const AnyView& view) const {
    Floats wide;
    if (is_wide(view.dtype)) {
      memcpy(&wide, words, sizeof(words));
      return wide;
    }
    const uint32_t pairs[] = {words[0].x, words[0].y, words[0].z, words[0].w};
#pragma unroll
    for (int i = 0; i < kRunLength; i += 2) {
      const float2 pair = unpack<T>(pairs[i / 2]);
      wide.values[i] = pair.x, wide.values[i + 1] = pair.y;
    }
    return wide;
  }

  // Gives the values as they were stored.
  template <class AnyView>
  __device__ __forceinline__ static Floats store(const AnyView& view, int64_t offset,
                                                 const Floats& wide) {
    if (is_wide(view.dtype)) {
      *reinterpret_cast<Floats*>(static_cast<float*>(view.data) + offset) = wide;
      return wide;
    }
    const float* const v = wide.values;
    const Run run{
        {{pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])}}};
    *reinterpret_cast<uint4*>(static_cast<T*>(view.data) + offset) = run.words[0];
    return run.widened(view);
  }
};

template <class T, class AnyView>
__device__ __forceinline__ Floats floats_at(const AnyView& view, int64_t offset) {
  Run<T, Bits::either> run;
  run.load(view, offset);
  return run.widened(view);
}

// `offset + gain` from `col` on, or 1 with no gain.
template <class T>
__device__ __forceinline__ Floats gains_at(const View& gain, int col, float offset) {
  Floats found = gain.data ? floats_at<T>(gain, col) : Floats{};
#pragma unroll
  for (float& own : found.values) own += gain.data ? offset : 1;
  return found;
}

template <class AnyView>
bool any_holds(DType dtype, std::initializer_list<AnyView> views) {
  for (const AnyView& view : views) {
    if (view.data && view.dtype == dtype) return true;
  }
  return false;
}

}  // namespace cutlass_ops
