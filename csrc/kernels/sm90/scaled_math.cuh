// The math of 8-bit operands. FP8 sums keep about 14 bits in the tensor cores, so each step starts
// afresh and CUDA cores add it up, while the other warp group multiplies.
#pragma once

#include <cuda_fp8.h>

#include "cutlass_ops/detail/wgmma_math.cuh"
#include "kernels/sm90/operand_scales.cuh"

namespace cutlass_ops {

using e4m3 = __nv_fp8_e4m3;
using i8 = int8_t;

namespace sm90 {

template <class Row, class Math>
class ScaledMath {
  using Scales = OperandScales<Row>;
  using Copied = typename Scales::Storage;
  // The registers hold the sums, and the products of one part of the columns.
  static constexpr int kWidth = Math::kWidth, kPart = std::min(kWidth, kScaleBlock);
  static constexpr int kParts = kWidth / kPart;
  static constexpr bool kIntegers = std::is_integral_v<typename Row::Element>;

 public:
  template <class Ring, class Issued>
  __device__ __forceinline__ static void run(const Scales& scales, Copied& copied, Ring& ring,
                                             const HeldTile& tile, int group, float* sums,
                                             Issued on_issued) {
    const int steps = tile.steps();
    if constexpr (!kIntegers) {
      if (scales.in_use()) {
        with_formats(scales.formats, [&](auto a, auto b) {
          add_steps<true, decltype(a), decltype(b)>(copied, ring, steps, group, sums);
        });
        return on_issued();
      }
    }
    const typename Scales::template OfTile<kWidth> of_tile(scales, copied, tile, group);
    if constexpr (kIntegers) {
      uint32_t integers[kWidth / 2] = {};
      Math::run(ring, steps, group, integers, [](int) {}, on_issued);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[i] = converted(integers[i], scales.keeps_integers);
    } else {
      with_formats(scales.formats, [&](auto a, auto b) {
        // Narrower tiles wait for memory, and gain nothing by it.
        if (kParts > 1 && scales.fast_sums) {
          accumulate<decltype(a), decltype(b)>(ring, steps, group, sums);
        } else {
          add_steps<false, decltype(a), decltype(b)>(copied, ring, steps, group, sums);
        }
      });
      on_issued();
    }
    of_tile.apply(sums);
  }

 private:
  // In place: from C++, the compiler keeps both values of every sum, and spills.
  __device__ __forceinline__ static float converted(uint32_t bits, int stays) {
    asm volatile("{.reg .pred p; setp.eq.s32 p, %1, 0; @p cvt.rn.f32.s32 %0, %0;}"
                 : "+r"(bits)
                 : "r"(stays));
    return __uint_as_float(bits);
  }

  template <class Visit>
  __device__ __forceinline__ static void with_formats(int formats, Visit visit) {
    const cutlass::float_e4m3_t narrow{};
    const cutlass::float_e5m2_t wide{};
    formats == 0   ? visit(narrow, narrow)
    : formats == 1 ? visit(narrow, wide)
    : formats == 2 ? visit(wide, narrow)
                   : visit(wide, wide);
  }

  // A full stage.
  template <class Ring>
  struct Step {
    typename Ring::Taken stage;
    typename Math::A a;
    typename Math::B b;

    __device__ __forceinline__ Step(Ring& ring, int group)
        : stage(ring.take()),
          a(stage.data, Math::first_row(group)),
          b(stage.data + Math::A::kBytes, 0) {}
  };

  // Starts the products of kCols columns from `first` on.
  template <class A, class B, int kCols, class Ring>
  __device__ __forceinline__ static void issue(const Step<Ring>& step, int first, float* sums,
                                               bool adds) {
    using Shape = cute::Shape<cute::_64, cute::Int<kCols>, cute::Int<Math::kDepth>>;
    using Atom = decltype(cute::SM90::GMMA::ss_op_selector<A, B, float, Shape>());
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < Row::kTileK; k += Math::kDepth) {
      detail::wgmma<Atom>(sums, std::make_index_sequence<kCols / 2>{}, adds || k > 0,
                          step.a.descriptor(0, k), step.b.descriptor(first, k));
    }
    cute::warpgroup_commit_batch();
  }

  template <int kCount>
  __device__ __forceinline__ static void fence(float* values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(values[i]);
  }

  template <class A, class B, class Ring>
  __device__ __forceinline__ static void accumulate(Ring& ring, int steps, int group, float* sums) {
    int done = 0;
#pragma unroll 1
    do {
      const Step<Ring> step(ring, group);
      issue<A, B, kWidth>(step, 0, sums, done > 0);
      cute::warpgroup_wait<0>();
      ring.release(step.stage);
    } while (++done < steps);
    fence<kWidth / 2>(sums);
  }

  template <bool kInBlocks, class A, class B, class Ring>
  __device__ __forceinline__ static void add_steps(const Copied& copied, Ring& ring, int steps,
                                                   int group, float* sums) {
    float products[kPart / 2];
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = 0;
    Step<Ring> next(ring, group);
#pragma unroll 1
    do {
      const Step<Ring> step = next;
      OfStep scales;
      if (kInBlocks) scales.read(copied.stages[step.stage.index]);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const bool is_last = part == kParts - 1;
        fence<kPart / 2>(products);
        issue<A, B, kPart>(step, part * kPart, products, false);
        // In a cluster, one thread frees the stage, and its scales, for its whole warp group.
        if (kInBlocks && is_last) Scales::meet(group);
        // The adding leaves no time to spare before the next products, so they are prepared now.
        if (is_last && steps > 1) next = Step<Ring>(ring, group);
        cute::warpgroup_wait<0>();
        fence<kPart / 2>(products);
        if (is_last) ring.release(step.stage);
#pragma unroll
        for (int i = 0; i < kPart / 2; ++i) {
          float& sum = sums[part * kPart / 2 + i];
          sum = kInBlocks ? fmaf(products[i], scales.factor(part, i), sum) : sum + products[i];
        }
      }
    } while (--steps > 0);
  }

  // A lane's block scales.
  struct OfStep {
    static constexpr int kPairs = Scales::kByColumns ? kWidth / 8 : 1;
    float rows[2];
    float2 cols[kPairs];

    __device__ __forceinline__ void read(const float* staged) {
      rows[0] = staged[Scales::own_row()], rows[1] = staged[Scales::own_row() + 8];
      const float* const of_b = staged + Row::kTileM + Scales::kByColumns * Scales::own_col();
#pragma unroll
      for (int i = 0; i < kPairs; ++i) cols[i] = *reinterpret_cast<const float2*>(of_b + 8 * i);
    }

    __device__ __forceinline__ float factor(int part, int index) const {
      const float2 pair = cols[Scales::kByColumns ? index / 4 : 0];
      return rows[half_of(index)] * ((Scales::kByColumns ? index % 2 : part) ? pair.y : pair.x);
    }
  };
};

}  // namespace sm90
}  // namespace cutlass_ops
