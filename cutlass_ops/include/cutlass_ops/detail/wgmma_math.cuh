// The wgmma main loop, on CuTe's atoms, for stages that TmaOperand fills: a, and then b.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numeric>
#include <utility>

#include "cutlass_ops/detail/stage_ring.cuh"
#include "cutlass_ops/detail/tma_operand.cuh"
#include "cutlass_ops/detail/wgmma_atoms.cuh"

namespace cutlass_ops::detail {

constexpr int kStripRows = 64;  // of one wgmma

// Of the boxes whose rows run along M or N: the longest that divide what one wgmma reads.
constexpr int box_row_bytes(int width, int element_bytes) {
  return std::gcd(width * element_bytes, 128);
}

// kExtent values of M or N in a stage, of which one wgmma reads kWidth.
template <class T, int kExtent, int kWidth, int kTileK, bool kMajorK>
class StagedOperand {
  static constexpr int kSize = sizeof(T), kRowBytes = kMajorK ? 128 : box_row_bytes(kWidth, kSize);
  static constexpr int kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;

 public:
  static constexpr int kBytes = kExtent * kTileK * kSize;

  // From value `first` of M or N on.
  __device__ StagedOperand(const char* data, int first) {
    constexpr uint32_t kBetweenBoxes = kMajorK ? 16 : kTileK * kRowBytes;
    low_ = (cute::cast_smem_ptr_to_uint(data) + offset(first, 0)) / 16 % (1 << 14) |
           kBetweenBoxes / 16 << 16;
  }

  __device__ uint64_t descriptor(int further, int k) const {
    constexpr uint64_t kHigh = uint32_t(8 * kRowBytes / 16 | kSwizzle << 30);
    return kHigh << 32 | (low_ + offset(further, k) / 16);
  }

 private:
  __device__ static constexpr uint32_t offset(int index, int k) {
    return kMajorK ? (k * kSize / 128 * kExtent + index) * 128 + k * kSize % 128
                   : index * kTileK * kSize + k * kRowBytes;
  }

  uint32_t low_;
};

// Calls Atom::fma(operands..., sums..., scale).
template <class Atom, class Sum, size_t... kIndices, class... Operands>
__device__ __forceinline__ void wgmma(Sum* sums, std::index_sequence<kIndices...>, bool adds,
                                      const Operands&... operands) {
  Atom::fma(operands..., sums[kIndices]..., gmma::ScaleOut(adds));
}

// For operands in shared memory. Only 16-bit ones may lie along M or N.
template <class T, int kWidth, bool kMajorKOfA, bool kMajorKOfB>
__host__ __device__ constexpr auto atom_for() {
  constexpr auto kA = kMajorKOfA ? gmma::Major::K : gmma::Major::MN;
  constexpr auto kB = kMajorKOfB ? gmma::Major::K : gmma::Major::MN;
  static_assert(sizeof(T) == 2 || (kMajorKOfA && kMajorKOfB));
  if constexpr (std::is_same_v<T, __half>) {
    return typename Atoms<kWidth>::template F16<kA, kB>{};
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return typename Atoms<kWidth>::template Bf16<kA, kB>{};
  } else if constexpr (std::is_same_v<T, float>) {
    return typename Atoms<kWidth>::Tf32{};
  } else {
    static_assert(std::is_same_v<T, int8_t>);
    return typename ByteAtoms<kWidth>::Int8{};
  }
}

// A tile whose kDown x kAcross warp groups take its strips of rows in turn, and each one part of
// its columns. A group's sums are its strips one after another, kPitch values apart.
template <class T, int kTileM, int kTileN, int kTileK, bool kMajorKOfA, bool kMajorKOfB, int kDown,
          int kAcross = 1, int kPitch = kTileN / kAcross / 2>
struct WgmmaMath {
  using Sum = std::conditional_t<std::is_integral_v<T>, uint32_t, float>;  // as the atoms take it
  static constexpr int kWidth = kTileN / kAcross, kStrips = kTileM / kStripRows / kDown;
  static constexpr int kDepth = 32 / sizeof(T);
  using Registers = std::make_index_sequence<kWidth / 2>;
  using A = StagedOperand<T, kTileM, kStripRows, kTileK, kMajorKOfA>;
  using B = StagedOperand<T, kTileN, kWidth, kTileK, kMajorKOfB>;

  __device__ static int first_row(int group) { return kDown > 1 ? group * kStripRows : 0; }
  __device__ static int first_col(int group) { return kAcross > 1 ? group * kWidth : 0; }

  // Starts the products of one stage, or of two that hold a and b.
  __device__ __forceinline__ static void issue(const char* with_a, const char* with_b, int group,
                                               Sum* sums, bool adds) {
    using Atom = decltype(atom_for<T, kWidth, kMajorKOfA, kMajorKOfB>());
    const A a(with_a, first_row(group));
    const B b(with_b + A::kBytes, first_col(group));
#pragma unroll
    for (int k = 0; k < kTileK; k += kDepth) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        wgmma<Atom>(sums + strip * kPitch, Registers{}, adds || k > 0,
                    a.descriptor(strip * kDown * kStripRows, k), b.descriptor(0, k));
      }
    }
  }

  // Keeps the compiler from moving a use of the sums across a wait.
  __device__ __forceinline__ static void fence(Sum* sums) {
#pragma unroll
    for (int i = 0; i < kStrips * kWidth / 2; ++i) {
      cute::warpgroup_fence_operand(sums[i / (kWidth / 2) * kPitch + i % (kWidth / 2)]);
    }
  }

  // Multiplies the next `steps` stages. meanwhile(step) runs while that step's products do, and
  // on_issued() before the last are awaited.
  template <class Ring, class Meanwhile, class Issued>
  __device__ __forceinline__ static void run(Ring& ring, int steps, int group, Sum* sums,
                                             Meanwhile meanwhile, Issued on_issued) {
    // Where the other group's step is long enough to cover a wait, stages are freed sooner.
    constexpr int kAhead = kDown * kAcross == 1 || kStrips * kWidth < 256;
    typename Ring::Taken last{};
    int step = 0;
#pragma unroll 1
    do {
      const auto stage = ring.take();
      cute::warpgroup_arrive();
      issue(stage.data, stage.data, group, sums, step > 0);
      cute::warpgroup_commit_batch();
      meanwhile(step);
      cute::warpgroup_wait<kAhead>();
      if (!kAhead || step > 0) ring.release(kAhead ? last : stage);
      last = stage;
    } while (++step < steps);
    on_issued();
    if constexpr (kAhead) {
      cute::warpgroup_wait<0>();
      ring.release(last);
    }
    __syncwarp();
    fence(sums);
  }
};

}  // namespace cutlass_ops::detail
