// A matrix product that one block computes from inside your kernel. See docs/block_gemm.md.
#pragma once

#include "cutlass_ops/detail/pipeline.cuh"
#include "cutlass_ops/detail/simt_math.cuh"
#include "cutlass_ops/detail/tensor_math.cuh"
#include "cutlass_ops/order.cuh"

namespace cutlass_ops {

namespace detail {

struct Part {
  int m = 0, n = 0;
};

// The smallest part, and of those the squarest, that gives each of `workers` one at most.
constexpr Part part_of(int m, int n, int unit, int workers) {
  Part best{m, n};
  for (int rows = unit; rows <= m; rows += unit) {
    for (int cols = unit; cols <= n; cols += unit) {
      if (m % rows || n % cols || m / rows * (n / cols) > workers) continue;
      const int gain = best.m * best.n - rows * cols;
      if (gain > 0 || (gain == 0 && rows + cols < best.m + best.n)) best = {rows, cols};
    }
  }
  return best;
}

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

// What a warp computes on tensor cores, or a thread on CUDA cores.
template <class T>
constexpr Part part_for(int m, int n, int threads) {
  return kIsHalf<T> ? part_of(m, n, 16, threads / 32) : part_of(m, n, 16 / sizeof(T), threads);
}

enum class Fault { none, type, gpu, threads, shape, stages, sums };

template <class T>
constexpr Fault fault_of(int m, int n, int k, int threads, int stage_k, int stages) {
  if (!kIsHalf<T> && !std::is_same_v<T, float> && !std::is_same_v<T, double>) return Fault::type;
#ifdef __CUDA_ARCH__
  if (kIsHalf<T> && __CUDA_ARCH__ < (std::is_same_v<T, __half> ? 750 : 800)) return Fault::gpu;
#endif
  if (threads < 32 || threads > 1024 || threads % 32) return Fault::threads;
  if (m < 16 || n < 16 || m > 512 || n > 512 || m % 16 || n % 16 || k < 1) return Fault::shape;
  if (stages < 2 || stage_k < 1 || stage_k * sizeof(T) % 32) return Fault::stages;
  const Part part = part_for<T>(m, n, threads);
  if (part.m * part.n > (kIsHalf<T> ? 32 * 128 : 64)) return Fault::sums;
  return Fault::none;
}

}  // namespace detail

// The product of a kM x kK matrix and a kK x kN matrix, by a block of kThreads threads. K passes
// through shared memory kStageK values at a time, in kStages stages.
template <class T, int kM, int kN, int kK, Order kOrderA = Order::row, Order kOrderB = Order::row,
          int kThreads = 256, int kStageK = 64 / sizeof(T), int kStages = 3>
class BlockGemm {
  using Fault = detail::Fault;
  static constexpr Fault kFault = detail::fault_of<T>(kM, kN, kK, kThreads, kStageK, kStages);
  static_assert(kFault != Fault::type,
                "BlockGemm: T must be __half, __nv_bfloat16, float or double");
  static_assert(kFault != Fault::gpu, "BlockGemm: __half needs sm_75, and __nv_bfloat16 sm_80");
  static_assert(kFault != Fault::threads,
                "BlockGemm: threads must be a multiple of 32, up to 1024");
  static_assert(kFault != Fault::shape,
                "BlockGemm: M and N must be multiples of 16 from 16 to 512, and K positive");
  static_assert(kFault != Fault::stages,
                "BlockGemm: there must be 2 stages or more, each a multiple of 32 bytes deep");
  static_assert(kFault != Fault::sums,
                "BlockGemm: M x N does not divide among the threads with at most 128 sums each "
                "(64 for float and double); take a smaller or rounder tile, or more threads");

  // An illegal shape goes on as a legal one, so that its message is the only one.
  static constexpr bool kLegal = kFault == Fault::none;
  using Element = std::conditional_t<kLegal, T, float>;
  template <int kExtent, bool kMajorK>
  using Operand = detail::Operand<Element, kLegal ? kExtent : 16, kLegal ? kStageK : 16, kMajorK,
                                  kLegal ? kThreads : 32>;
  using A = Operand<kM, kOrderA == Order::row>;
  using B = Operand<kN, kOrderB == Order::col>;
  static constexpr detail::Part kPart =
      detail::part_for<Element>(A::kExtent, B::kExtent, kLegal ? kThreads : 32);
  using Math =
      std::conditional_t<detail::kIsHalf<Element>, detail::TensorMath<A, B, kPart.m, kPart.n>,
                         detail::SimtMath<A, B, kPart.m, kPart.n>>;

 public:
  using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

  // What `shared` must hold. It must start on a multiple of 16 bytes.
  static constexpr int kSharedBytes = kStages * (A::kElements + B::kElements) * sizeof(T);

  // Calls finish(row, col, sum) once for each element of a @ b. Every thread of the block must call
  // this with the same arguments. a and b are in global memory; lda and ldb are in elements.
  template <class Finish>
  __device__ __forceinline__ static void run(const T* a, int64_t lda, const T* b, int64_t ldb,
                                             void* shared, Finish finish) {
    multiply(a, lda, b, ldb, shared, [&](const auto& math, int i, int j) {
      finish(math.row(i), math.col(j), math.sums[i][j]);
      finish(math.row(i), math.col(j + 1), math.sums[i][j + 1]);
    });
  }

  // d = alpha * a @ b + beta * d, where d is row-major. With beta = 0, d is not read.
  template <class Out>
  __device__ __forceinline__ static void run(const T* a, int64_t lda, const T* b, int64_t ldb,
                                             Out* d, int64_t ldd, void* shared, Sum alpha = 1,
                                             Sum beta = 0) {
    struct alignas(2 * sizeof(Out)) Pair {
      Out first, second;
    };
    // Tensor cores leave each thread pairs of neighbours.
    const bool by_pairs = detail::kIsHalf<T> && beta == 0 && ldd % 2 == 0 &&
                          reinterpret_cast<uintptr_t>(d) % sizeof(Pair) == 0;
    multiply(a, lda, b, ldb, shared, [&](const auto& math, int i, int j) {
      Out* const d_row = d + math.row(i) * ldd;
      if (by_pairs) {
        *reinterpret_cast<Pair*>(d_row + math.col(j)) = {Out(alpha * math.sums[i][j]),
                                                         Out(alpha * math.sums[i][j + 1])};
        return;
      }
#pragma unroll
      for (int own = j; own < j + 2; ++own) {
        Out& result = d_row[math.col(own)];
        result = Out(alpha * math.sums[i][own] + (beta == 0 ? Sum(0) : beta * Sum(result)));
      }
    });
  }

 private:
  template <class FinishTwo>
  __device__ __forceinline__ static void multiply(const T* a, int64_t lda, const T* b, int64_t ldb,
                                                  void* shared, FinishTwo finish_two) {
    if constexpr (kLegal) {
      const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
      if (blockDim.x * blockDim.y * blockDim.z != kThreads) __trap();
      A from_a(a, lda, kM, is_aligned(a, lda), thread);
      B from_b(b, ldb, kN, is_aligned(b, ldb), thread);
      // Spare threads copy their share, and repeat another's sums.
      Math math{thread % Math::kThreads};
      __syncthreads();
      detail::accumulate<kStages, kStageK>(from_a, from_b, math, static_cast<T*>(shared), kK, 0);
      __syncthreads();
      if (thread < Math::kThreads) {
#pragma unroll
        for (int i = 0; i < Math::kRows; ++i) {
#pragma unroll
          for (int j = 0; j < Math::kCols; j += 2) finish_two(math, i, j);
        }
      }
      __syncthreads();
    }
  }

  __device__ static bool is_aligned(const T* data, int64_t stride) {
    return (reinterpret_cast<uintptr_t>(data) | stride * sizeof(T)) % 16 == 0;
  }
};

}  // namespace cutlass_ops
