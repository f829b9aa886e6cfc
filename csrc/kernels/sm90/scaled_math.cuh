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
  // As WgmmaMath::run, but only the first step calls meanwhile().
  template <class Ring, class Meanwhile, class Issued>
  __device__ __forceinline__ static void run(const Scales& scales, Copied& copied, Ring& ring,
                                             const HeldTile& tile, int group, float* sums,
                                             Meanwhile meanwhile, Issued on_issued) {
    const int steps = tile.steps();
    if constexpr (!kIntegers) {
      if (scales.in_use()) {
        with_formats(scales.formats, [&](auto a, auto b) {
          const auto multiply = [&](auto factors) {
            using A = decltype(a);
            using B = decltype(b);
            const int left = start<factors, A, B>(copied, ring, steps, group, sums, meanwhile);
            add_steps<factors, A, B>(copied, ring, left, group, sums);
          };
          scales.by_columns(kWidth) ? multiply(cute::C<Factors::by_columns>{})
                                    : multiply(cute::C<Factors::by_rows>{});
        });
        return on_issued();
      }
    }
    typename Scales::template OfTile<kWidth> of_tile(scales, copied, group);
    const auto in_first_step = [&](int step) {
      if (step > 0) return;
      meanwhile(0);
      of_tile.fetch(tile);
    };
    if constexpr (kIntegers) {
      uint32_t integers[kWidth / 2] = {};
      Math::run(ring, steps, group, integers, in_first_step, on_issued);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[i] = converted(integers[i], scales.keeps_integers);
    } else {
      with_formats(scales.formats, [&](auto a, auto b) {
        using A = decltype(a);
        using B = decltype(b);
        const int left =
            start<Factors::none, A, B>(copied, ring, steps, group, sums, in_first_step);
        // Narrower tiles wait for memory, and gain nothing by it.
        if (kParts > 1 && scales.fast_sums) {
          accumulate<A, B>(ring, left, group, sums);
        } else {
          add_steps<Factors::none, A, B>(copied, ring, left, group, sums);
        }
      });
      on_issued();
    }
    of_tile.apply(sums);
  }

 private:
  enum class Factors { none, by_rows, by_columns };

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

  // Starts the products of a stage, for kCols columns from `first` on.
  template <class A, class B, int kCols>
  __device__ __forceinline__ static void issue(const char* stage, int group, int first, float* sums,
                                               bool adds) {
    using Shape = cute::Shape<cute::_64, cute::Int<kCols>, cute::Int<Math::kDepth>>;
    using Atom = decltype(cute::SM90::GMMA::ss_op_selector<A, B, float, Shape>());
    const typename Math::A a(stage, Math::first_row(group));
    const typename Math::B b(stage + Math::A::kBytes, 0);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < Row::kTileK; k += Math::kDepth) {
      detail::wgmma<Atom>(sums, std::make_index_sequence<kCols / 2>{}, adds || k > 0,
                          a.descriptor(0, k), b.descriptor(first, k));
    }
    cute::warpgroup_commit_batch();
  }

  template <int kCount>
  __device__ __forceinline__ static void fence(float* values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(values[i]);
  }

  // Gives the sums their first value, and returns how many steps are left. A wide tile's first step
  // goes straight to them, which leaves the registers of the products to meanwhile().
  template <Factors kFactors, class A, class B, class Ring, class Meanwhile>
  __device__ __forceinline__ static int start(const Copied& copied, Ring& ring, int steps,
                                              int group, float* sums, Meanwhile meanwhile) {
    if constexpr (kParts == 1) {
      meanwhile(0);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[i] = 0;
      return steps;
    } else {
      const auto stage = ring.take();
      issue<A, B, kWidth>(stage.data, group, 0, sums, false);
      meanwhile(0);
      OfStep<false> scales;
      if (kFactors != Factors::none) {
        scales.read(copied.stages[stage.index]);
        ring.release_copies(stage);
      }
      cute::warpgroup_wait<0>();
      fence<kWidth / 2>(sums);
      ring.release(stage);
      if (kFactors != Factors::none) {
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i)
          sums[i] = fmaf(sums[i], scales.factor(i / (kPart / 2), i), 0);
      }
      return steps - 1;
    }
  }

  template <class A, class B, class Ring>
  __device__ __forceinline__ static void accumulate(Ring& ring, int steps, int group, float* sums) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      const auto stage = ring.take();
      issue<A, B, kWidth>(stage.data, group, 0, sums, true);
      cute::warpgroup_wait<0>();
      ring.release(stage);
    }
    fence<kWidth / 2>(sums);
  }

  template <Factors kFactors, class A, class B, class Ring>
  __device__ __forceinline__ static void add_steps(const Copied& copied, Ring& ring, int steps,
                                                   int group, float* sums) {
    constexpr bool kInBlocks = kFactors != Factors::none;
    float products[kPart / 2];
    if (kParts > 1 && steps == 0) return;
#pragma unroll 1
    do {
      const auto stage = ring.take();
      OfStep<kFactors == Factors::by_columns> scales;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        fence<kPart / 2>(products);
        issue<A, B, kPart>(stage.data, group, part * kPart, products, false);
        // Or else ptxas has the last wgmma wait for the scales.
        if (kInBlocks) __syncwarp();
        if (kInBlocks && part == 0) scales.read(copied.stages[stage.index]);
        if (kInBlocks && part == kParts - 1) ring.release_copies(stage);
        cute::warpgroup_wait<0>();
        fence<kPart / 2>(products);
        if (part == kParts - 1) ring.release(stage);
#pragma unroll
        for (int i = 0; i < kPart / 2; ++i) {
          float& sum = sums[part * kPart / 2 + i];
          sum = kInBlocks ? fmaf(products[i], scales.factor(part, i), sum) : sum + products[i];
        }
      }
    } while (--steps > 0);
  }

  // A lane's block scales.
  template <bool kByColumns>
  struct OfStep {
    static constexpr int kPairs = kByColumns ? kWidth / 8 : 1;
    float rows[2];
    float2 cols[kPairs];

    __device__ __forceinline__ void read(const float* staged) {
      rows[0] = staged[Scales::own_row()], rows[1] = staged[Scales::own_row() + 8];
      const float* const of_b = staged + Row::kTileM + kByColumns * Scales::own_col();
#pragma unroll
      for (int i = 0; i < kPairs; ++i) cols[i] = *reinterpret_cast<const float2*>(of_b + 8 * i);
    }

    __device__ __forceinline__ float factor(int part, int index) const {
      const float2 pair = cols[kByColumns ? index / 4 : 0];
      const float col = (kByColumns ? index % 2 : part) ? pair.y : pair.x;
      // An FMA is slow if its three operands share a bank of registers, as a sum and its product
      // do. Two ways to write the factor give it a register in each bank.
      return fmaf(rows[half_of(index)], col, index % 2 ? 0.f : -0.f);
    }
  };
};

}  // namespace sm90
}  // namespace cutlass_ops
