// The math of 8-bit operands. FP8 sums keep about 14 bits in the tensor cores, so each step starts
// afresh and CUDA cores add it up, while the other warp group multiplies.
#pragma once

#include <cuda_fp8.h>

#include "cutlass_ops/detail/wgmma_math.cuh"
#include "kernels/sm90/load/operand_scales.cuh"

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
  // As WgmmaMath::run, but it calls meanwhile() once, by the first step.
  template <class Ring, class Meanwhile, class Issued>
  __device__ __forceinline__ static void run(const Scales& scales, Copied& copied, Ring& ring,
                                             const HeldTile& tile, int group, float* sums,
                                             Meanwhile meanwhile, Issued on_issued) {
    const int steps = tile.steps();
    if constexpr (!kIntegers) {
      if (scales.in_use()) {
        with_formats(scales.formats, [&](auto a, auto b) {
          using A = decltype(a);
          using B = decltype(b);
          meanwhile(0);
          clear(sums);
          constexpr bool kTakesMarks =
              kParts > 1 && std::is_same_v<A, cutlass::float_e4m3_t> && std::is_same_v<A, B>;
          if constexpr (kTakesMarks) {
            if (scales.has_marks()) {
              return add_steps<Factors::marked, A, B>(
                  copied, ring, steps, group, sums, [&](int part, int left, auto& products) {
                    scales.apply_columns(tile, part, left, products);
                  });
            }
          }
          if (scales.by_columns(kWidth)) {
            add_steps<Factors::by_columns, A, B>(copied, ring, steps, group, sums);
          } else {
            add_steps<Factors::by_rows, A, B>(copied, ring, steps, group, sums);
          }
        });
        if (kParts > 1) uncross(sums, scales.formats < 4 ? 1 : 0);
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
        const int left = start<A, B>(ring, steps, group, sums, in_first_step);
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
  enum class Factors { none, by_rows, by_columns, marked };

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

  struct Operands {
    typename Math::A a;
    typename Math::B b;

    __device__ Operands(const char* stage, int group)
        : a(stage, Math::first_row(group)), b(stage + Math::A::kBytes, 0) {}
  };

  // Starts the products of a stage, for kCols columns from `first` on.
  template <class A, class B, int kCols>
  __device__ __forceinline__ static void issue(const Operands& operands, int first, float* sums,
                                               bool adds) {
    using Atom =
        typename detail::ByteAtoms<kCols>::template Fp8<std::is_same_v<A, cutlass::float_e5m2_t>,
                                                        std::is_same_v<B, cutlass::float_e5m2_t>>;
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < Row::kTileK; k += Math::kDepth) {
      detail::wgmma<Atom>(sums, std::make_index_sequence<kCols / 2>{}, adds || k > 0,
                          operands.a.descriptor(0, k), operands.b.descriptor(first, k));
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
  template <class A, class B, class Ring, class Meanwhile>
  __device__ __forceinline__ static int start(Ring& ring, int steps, int group, float* sums,
                                              Meanwhile meanwhile) {
    if constexpr (kParts == 1) {
      meanwhile(0);
      clear(sums);
      return steps;
    } else {
      const auto stage = ring.take();
      issue<A, B, kWidth>({stage.data, group}, 0, sums, false);
      meanwhile(0);
      cute::warpgroup_wait<0>();
      fence<kWidth / 2>(sums);
      ring.release(stage);
      return steps - 1;
    }
  }

  __device__ __forceinline__ static void clear(float* sums) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = 0;
  }

  // The compiler must not know that `one` is 1, or it would undo the crossing. The store never
  // runs, but its vector makes ptxas keep each pair in neighbouring registers.
  __device__ __forceinline__ static void uncross(float* sums, float one) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 2) {
      asm volatile(
          "{.reg .pred p; .reg .f32 t; setp.eq.f32 p, %2, 0f00000000;"
          "@p st.shared.v2.f32 [%3], {%0, %1};"
          "mul.f32 t, %0, %2; mul.f32 %0, %1, %2; mov.f32 %1, t;}"
          : "+f"(sums[i]), "+f"(sums[i + 1])
          : "f"(one), "r"(0));
    }
  }

  template <class A, class B, class Ring>
  __device__ __forceinline__ static void accumulate(Ring& ring, int steps, int group, float* sums) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      const auto stage = ring.take();
      issue<A, B, kWidth>({stage.data, group}, 0, sums, true);
      cute::warpgroup_wait<0>();
      ring.release(stage);
    }
    fence<kWidth / 2>(sums);
  }

  // apply_columns() scales the products of a part that is marked.
  template <Factors kFactors, class A, class B, class Ring,
            class ApplyColumns = void (*)(int, int, float*)>
  __device__ __forceinline__ static void add_steps(const Copied& copied, Ring& ring, int steps,
                                                   int group, float* sums,
                                                   ApplyColumns apply_columns = {}) {
    constexpr bool kInBlocks = kFactors != Factors::none;
    // All that a warp group does between two parts must fit in the time of the other group's part.
    // So it takes the next stage while it waits.
    constexpr bool kLooksAhead = kParts > 1;
    // Neighbouring sums trade places, or each would share a bank of registers with its product and
    // slow their FMA.
    constexpr int kCrossed = kInBlocks && kParts > 1;
    if (kLooksAhead && !kInBlocks && steps == 0) return;
    float products[kPart / 2];
    typename Ring::Taken next{};
    Operands operands(next.data, group);
    OfStep<kFactors == Factors::by_columns> ahead;
    bool is_next_plain = false;  // whether there is a next step, and it has no mark
    const auto take = [&] {
      next = ring.take();
      operands = {next.data, group};
      if (kInBlocks && kLooksAhead) ahead.read(copied.stages[next.index]);
      if constexpr (kFactors == Factors::marked) is_next_plain = !ahead.has_mark();
    };
    const auto add_step = [&](auto has_marks) __attribute__((always_inline)) {
      if (!kLooksAhead) take();
      const auto stage = next;
      auto scales = ahead;
      is_next_plain = false;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const bool is_last = part == kParts - 1;
        fence<kPart / 2>(products);
        issue<A, B, kPart>(operands, part * kPart, products, false);
        // Or else ptxas has the last wgmma wait for what follows.
        if (kInBlocks || kLooksAhead) __syncwarp();
        if (kInBlocks && !kLooksAhead) scales.read(copied.stages[stage.index]);
        if (kInBlocks && part == 0) ring.release_copies(stage);
        if (is_last && --steps > 0 && kLooksAhead) take();
        cute::warpgroup_wait<0>();
        fence<kPart / 2>(products);
        if (is_last) ring.release(stage);
        if constexpr (has_marks) {
          if (scales.take_mark(part)) apply_columns(part, steps + is_last, products);
        }
#pragma unroll
        for (int i = 0; i < kPart / 2; ++i) {
          float& sum = sums[part * kPart / 2 + (i ^ kCrossed)];
          sum = kInBlocks ? fmaf(products[i], scales.factor(part, i), sum) : sum + products[i];
        }
      }
    };
    if (kLooksAhead) take();
    if constexpr (kFactors == Factors::marked) {
      // A step with a mark has its own code, so that the others meet no branch.
#pragma unroll 1
      do {
#pragma unroll 1
        while (is_next_plain) add_step(std::false_type{});
        if (steps > 0) add_step(std::true_type{});
      } while (steps > 0);
    } else {
#pragma unroll 1
      do {
        add_step(std::false_type{});
      } while (steps > 0);
    }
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

    __device__ __forceinline__ bool has_mark() const {
      return __any_sync(~0u, (__float_as_int(cols[0].x) | __float_as_int(cols[0].y)) < 0);
    }

    // If the part is marked, its columns are left with a scale of 1.
    __device__ __forceinline__ bool take_mark(int part) {
      float& scale = part ? cols[0].y : cols[0].x;
      const bool is_marked = __any_sync(~0u, signbit(scale));
      scale = is_marked ? 1 : scale;
      return is_marked;
    }

    __device__ __forceinline__ float factor(int part, int index) const {
      const float2 pair = cols[kByColumns ? index / 4 : 0];
      return rows[row_of(index)] * ((kByColumns ? index % 2 : part) ? pair.y : pair.x);
    }
  };
};

}  // namespace sm90
}  // namespace cutlass_ops
