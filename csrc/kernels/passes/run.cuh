// Eight neighbouring values of a tensor that is float32 or 16-bit.
#pragma once

#include <initializer_list>

#include "kernels/common/output.cuh"

namespace cutlass_ops {

constexpr int kRunLength = 8;
using Floats = Vector<float, kRunLength>;

// As they were loaded. A thread widens them later, so that all its loads are in flight together.
// Without kMayBeWide they are of T, and take half the registers.
template <class T, bool kMayBeWide>
struct Run {
  uint4 words[1 + kMayBeWide] = {};

  template <class AnyView>
  __device__ __forceinline__ void load(const AnyView& view, int64_t offset) {
    const bool is_wide = kMayBeWide && view.dtype == DType::f32;
    const auto* from =
        reinterpret_cast<const uint4*>(static_cast<T*>(view.data) + (offset << is_wide));
    words[0] = from[0];
    if (is_wide) words[kMayBeWide] = from[1];
  }

  template <class AnyView>
  __device__ __forceinline__ Floats widened(const AnyView& view) const {
    Floats wide;
    Vector<T, kRunLength> narrow;
    memcpy(&narrow, words, sizeof(narrow));
    if (!kMayBeWide || view.dtype != DType::f32) return convert<float>(narrow);
    memcpy(&wide, words, sizeof(words));
    return wide;
  }

  // Gives the values as they were stored.
  template <class AnyView>
  __device__ __forceinline__ static Floats store(const AnyView& view, int64_t offset,
                                                 const Floats& wide) {
    if (kMayBeWide && view.dtype == DType::f32) {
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

// `offset + gain` from `col` on, or 1 with no gain.
template <class T>
__device__ __forceinline__ Floats gains_at(const View& gain, int col, float offset) {
  Run<T, true> run;
  if (gain.data) run.load(gain, col);
  Floats found = run.widened(gain);
#pragma unroll
  for (float& own : found.values) own += gain.data ? offset : 1;
  return found;
}

// Chooses among a pass's kernels: for float16 or bfloat16, and with float32 among them or not.
struct RunTypes {
  bool is_bf16 = false, has_wide = false;

  template <class AnyView>
  void add(std::initializer_list<AnyView> views) {
    for (const AnyView& view : views) {
      is_bf16 |= view.data && view.dtype == DType::bf16;
      has_wide |= view.data && view.dtype == DType::f32;
    }
  }
  // Every kernel takes a float32 gain.
  void add_gain(const View& gain) { is_bf16 |= gain.data && gain.dtype == DType::bf16; }
};

}  // namespace cutlass_ops
