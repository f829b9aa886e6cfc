// A TMA and wgmma product that one block computes from inside your kernel, on Hopper. See
// docs/block_gemm.md.
#pragma once

#include "cutlass_ops/detail/wgmma_math.cuh"
#include "cutlass_ops/order.cuh"

namespace cutlass_ops {

// Computes kM x kN tiles of a @ b. K passes through shared memory 64 values at a time.
template <class T, int kM, int kN, Order kOrderA = Order::row, Order kOrderB = Order::row,
          int kStages = 4>
class WgmmaGemm {
  static constexpr int kStageK = 64;
  // A warp hands out its sums through a subtile in shared memory, padded against bank conflicts.
  static constexpr int kSubtileRows = 16, kSubtileCols = 32, kPitch = kSubtileCols + 8;
  static constexpr int kSwizzleBytes = 1024, kMostExtent = INT32_MAX - 1023;

  static constexpr bool kLegalType = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;
  static constexpr bool kLegalShape =
      (kM == 64 || kM == 128) && kN > 0 && kN <= 256 && kN % 64 == 0;
  static constexpr bool kFits =
      kStages >= 2 &&
      kStages * (kM + kN) * kStageK * 2 + kM * kPitch * 4 + 2 * kSwizzleBytes <= 227 * 1024;
  static_assert(kLegalType, "WgmmaGemm: T must be __half or __nv_bfloat16");
  static_assert(kLegalShape, "WgmmaGemm: M must be 64 or 128, and N 64, 128, 192 or 256");
  static_assert(!kLegalShape || kFits,
                "WgmmaGemm: there must be 2 stages or more, and no more than shared memory holds");

  // An illegal shape goes on as a legal one, so that its message is the only one.
  static constexpr bool kLegal = kLegalType && kLegalShape && kFits;
  static constexpr int kRows = kLegal ? kM : 64, kCols = kLegal ? kN : 64, kMathThreads = 2 * kRows;
  using Element = std::conditional_t<kLegal, T, __half>;
  using Math = detail::WgmmaMath<Element, kRows, kCols, kStageK, kOrderA == Order::row,
                                 kOrderB == Order::col, kMathThreads / 128>;
  static constexpr int kCount = kLegal ? kStages : 2,
                       kStageBytes = Math::A::kBytes + Math::B::kBytes;
  using Ring = detail::StageRing<kCount>;
  using LoadA = detail::TmaOperand<Element, kStageK, kOrderA == Order::row>;
  using LoadB = detail::TmaOperand<Element, kStageK, kOrderB == Order::col>;

  struct Shared {
    char stages[kCount * kStageBytes];
    float subtiles[kMathThreads / 32][kSubtileRows][kPitch];
    typename Ring::Barriers barriers;
  };

  template <class Load, int kWhich>
  class Operand {
    friend WgmmaGemm;
    Load load;
    int k;
  };

 public:
  // The block must be this many threads along x.
  static constexpr int kThreads = kMathThreads + 32;
  // What `shared` must hold. It must start on a multiple of 16 bytes.
  static constexpr int kSharedBytes = sizeof(Shared) + kSwizzleBytes;

  // Pass these to the kernel as `const __grid_constant__` parameters.
  using A = Operand<LoadA, 0>;
  using B = Operand<LoadB, 1>;

  // On the host. `data` is in device memory, and it and `ld` elements are multiples of 16 bytes.
  // Returns cudaErrorInvalidValue if not, or if an extent is not from 1 to 2^31 - 1024.
  static cudaError_t describe(A& a, const T* data, int64_t m, int64_t k, int64_t ld) {
    return describe_operand(a, kRows, data, m, k, ld, kOrderA == Order::row);
  }
  static cudaError_t describe(B& b, const T* data, int64_t k, int64_t n, int64_t ld) {
    return describe_operand(b, kCols, data, n, k, ld, kOrderB == Order::col);
  }

  // Every thread of the block builds it, once. It synchronizes the block, and keeps `shared`.
  __device__ explicit WgmmaGemm(void* shared)
      : shared_(*reinterpret_cast<Shared*>(static_cast<char*>(shared) +
                                           -cute::cast_smem_ptr_to_uint(shared) % kSwizzleBytes)),
        loads_(cutlass::canonical_warp_idx_sync() == kMathThreads / 32),
        ring_(shared_.barriers, shared_.stages, {kCount, kStageBytes}) {
    if (blockDim.x != kThreads || blockDim.y * blockDim.z != 1) __trap();
    if (threadIdx.x == 0) shared_.barriers.init(kMathThreads / 128);
    cutlass::arch::fence_barrier_init();
    __syncthreads();
  }

  WgmmaGemm(const WgmmaGemm&) = delete;

  // Calls finish(row, col, sum) once for each element of a @ b that is in the tile whose corner is
  // (top, left), both multiples of 8. Every thread of the block must call this with the same
  // arguments. It does not synchronize the block, so the next tile loads during `finish`.
  template <class Finish>
  __device__ __forceinline__ void run(const A& a, const B& b, int top, int left, Finish finish) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (a.k != b.k || max(unsigned(top), unsigned(left)) > kMostExtent || (top | left) % 8)
      __trap();
    const int steps = (a.k + kStageK - 1) / kStageK;
    if (loads_) return load(a, b, top, left, steps);
    float sums[kCols / 2];
    Math::run(ring_, steps, cutlass::canonical_warp_group_idx(), sums, [](int) {}, [] {});
    hand_out(sums, top, left, a.load.end(), b.load.end(), finish);
#else
    __trap();
#endif
  }

 private:
  template <class Own>
  static cudaError_t describe_operand(Own& operand, int tile, const T* data, int64_t extent,
                                      int64_t k, int64_t ld, bool major_k) {
    const int64_t rows = major_k ? extent : k, cols = major_k ? k : extent;
    if (!data || std::min(rows, cols) < 1 || std::max(rows, cols) > kMostExtent || ld < cols ||
        ld > INT64_MAX / 2) {
      return cudaErrorInvalidValue;
    }
    operand.k = k;
    return operand.load.describe({data, sizeof(T), 1, rows, cols, 0, ld}, tile);
  }

  __device__ __forceinline__ void load(const A& a, const B& b, int top, int left, int steps) {
    // TMA is to see what this kernel has written with plain stores.
    asm volatile("fence.proxy.async.global;" ::: "memory");
    const auto of_a = a.load.part(top);
    const auto of_b = b.load.part(left);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring_.fill(of_a.arriving_bytes + of_b.arriving_bytes, [&](char* stage, uint64_t* barrier) {
        a.load.template load<kRows / 64>(of_a, stage, barrier, step);
        b.load.template load<kCols / 64>(of_b, stage + Math::A::kBytes, barrier, step);
      });
    }
    __syncwarp();
  }

  // Neighbouring lanes get neighbouring columns, so that the accesses of `finish` coalesce.
  template <class Finish>
  __device__ __forceinline__ void hand_out(const float* sums, int top, int left, int m, int n,
                                           Finish& finish) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first_row = top + warp * kSubtileRows;
    auto& subtile = shared_.subtiles[warp];
#pragma unroll
    for (int start = 0; start < kCols; start += kSubtileCols, sums += kSubtileCols / 2) {
      __syncwarp();
#pragma unroll
      for (int pair = 0; pair < kSubtileCols / 4; ++pair) {
        float* const place = &subtile[lane / 4 + pair % 2 * 8][pair / 2 * 8 + lane % 4 * 2];
        *reinterpret_cast<float2*>(place) = {sums[2 * pair], sums[2 * pair + 1]};
      }
      __syncwarp();
      float column[kSubtileRows];
#pragma unroll
      for (int row = 0; row < kSubtileRows; ++row) column[row] = subtile[row][lane];
      const int col = left + start + lane, rows = col < n ? m - first_row : 0;
#pragma unroll
      for (int row = 0; row < kSubtileRows; ++row) {
        if (row < rows) finish(first_row + row, col, column[row]);
      }
    }
    __syncwarp();
  }

  Shared& shared_;
  const bool loads_;
  Ring ring_;
};

}  // namespace cutlass_ops
