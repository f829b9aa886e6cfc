// 16-bit products with so short a K that moving c and the result is most of the work. A persistent
// wgmma block has too few bytes in flight for that, so many small blocks share each SM, with no
// pipeline: while one waits for memory, the others run.
#pragma once

#include "cutlass_ops/detail/tensor_math.cuh"
#include "kernels/common/block_work.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/common/subtile.cuh"

namespace cutlass_ops::shallow {

struct Params : TiledProblem {
  SubtileAccess access;
};

template <class Row>
struct Gemm {
  using Work = BlockWork<Row>;
  using T = typename Work::T;
  using Math = detail::TensorMath<typename Work::A, typename Work::B, Row::kWarpM, Row::kWarpN>;

  // A warp's slots hold all of its 16-bit results, or half of its float32 ones.
  static constexpr int kSlots = Row::kWarpM * Row::kWarpN * sizeof(T) / kSubtileBytes;

  struct Shared {
    alignas(kVectorBytes) char slots[Row::kThreads / 32][kSlots][kSubtileBytes];
    T a[Work::A::kElements], b[Work::B::kElements];
  };
  static_assert(sizeof(Shared) <= Row::kSharedBytes && Math::kThreads == Row::kThreads);

  const Params& p;
  Shared& shared;
  Work work{p};
  Math math{int(threadIdx.x)};
  const float alpha = p.out.alpha, beta = p.out.beta;

  __device__ __forceinline__ void run() {
    const bool wide = holds_wide<T>(p.out.d);
    wait_for_earlier_kernels();
    wide ? fetch_c<float>(0) : fetch_c<T>(0);
    accumulate();
    launch_dependents();
    wide ? store<float>() : store<T>();
  }

  __device__ __forceinline__ void accumulate() {
#pragma unroll 1
    for (int left = work.k_extent; left > 0; left -= Row::kTileK) {
      if (left < work.k_extent) __syncthreads();
      load(work.a, shared.a, left);
      load(work.b, shared.b, left);
      detail::finish_copies();
      __syncthreads();
#pragma unroll 1
      for (int k = 0; k < min(left, Row::kTileK); k += Math::kStep) {
        math.multiply(math.read(shared.a, shared.b, k));
      }
    }
  }

  template <class Operand>
  __device__ __forceinline__ static void load(Operand& operand, T* stage, int left) {
    operand.is_whole() && left >= Row::kTileK ? operand.load_whole_async(stage, 0, 1)
                                              : operand.load_async(stage, left);
  }

  template <class Out>
  __device__ __forceinline__ void store() {
    constexpr int kCols = Subtile<Out>::kCols, kAcross = Row::kWarpN / kCols;
#pragma unroll
    for (int first = 0; first < Row::kWarpM / kSubtileRows * kAcross; first += kSlots) {
      if (first > 0) {
        __syncwarp();
        fetch_c<Out>(first);
        detail::finish_copies();
        __syncwarp();
      }
#pragma unroll
      for (int index = first; index < first + kSlots; ++index) {
        stage(subtile_at<Out>(index), index / kAcross, index % kAcross * kCols);
      }
      __syncwarp();
      if (p.access.d_aligned && is_inside()) {
        for_each_whole_subtile<Out>(first,
                                    [&](const auto& subtile) { subtile.store_vectors(p.out.d); });
        continue;
      }
      for_each_subtile<Out>(first, [&](const Subtile<Out>& subtile) {
        subtile.template store<2>(p.out.d, p.access);
      });
    }
  }

  template <class Out>
  __device__ __forceinline__ void stage(const Subtile<Out>& subtile, int strip, int left) const {
#pragma unroll
    for (int group = 0; group < Subtile<Out>::kCols / 16; ++group) {
      typename Subtile<Out>::Sums sums;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums.values[i] =
            alpha * math.sums[2 * strip + i / 2 % 2][left / 4 + 4 * group + i / 4 * 2 + i % 2];
      }
      if (p.out.c.data) subtile.add_group(group, beta, sums);
      subtile.write_group(group, sums);
    }
  }

  template <class Out>
  __device__ __forceinline__ void fetch_c(int first) const {
    if (!p.out.c.data) return;
    if (p.access.c_aligned && is_inside()) {
      return for_each_whole_subtile<Out>(
          first, [&](const auto& subtile) { subtile.fetch_async(p.out.c); });
    }
    for_each_subtile<Out>(first, [&](const Subtile<Out>& subtile) {
      subtile.template fetch<T, 2>(p.out.c, p.access, p.n - subtile.col);
    });
  }

  // A block is short, so that checking edges would be a good part of its time.
  __device__ bool is_inside() const {
    return work.top + Row::kTileM <= p.m && work.left + Row::kTileN <= p.n;
  }

  template <class Out, class Visit>
  __device__ __forceinline__ void for_each_whole_subtile(int first, Visit visit) const {
#pragma unroll
    for (int index = first; index < first + kSlots; ++index) {
      Subtile<Out> subtile = subtile_at<Out>(index);
      subtile.rows = kSubtileRows;
      subtile.cols = Subtile<Out>::kCols;
      visit(subtile);
    }
  }

  template <class Out, class Visit>
  __device__ __forceinline__ void for_each_subtile(int first, Visit visit) const {
#pragma unroll 1
    for (int index = first; index < first + kSlots; ++index) {
      if (const Subtile<Out> subtile = subtile_at<Out>(index); !subtile.empty()) visit(subtile);
    }
  }

  template <class Out>
  __device__ __forceinline__ Subtile<Out> subtile_at(unsigned index) const {
    constexpr int kCols = Subtile<Out>::kCols, kAcross = Row::kWarpN / kCols;
    const int row = work.top + math.top() + index / kAcross * kSubtileRows;
    const int col = work.left + math.left() + index % kAcross * kCols;
    return {shared.slots[threadIdx.x / 32][index % kSlots],
            work.tile.matrix,
            row,
            col,
            min(int{kSubtileRows}, p.m - row),
            min(kCols, p.n - col),
            int(threadIdx.x % 32)};
  }
};

template <class Row>
__global__ void __launch_bounds__(Row::kThreads, Row::kBlocksPerSm)
    gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char shared[];
  Gemm<Row>{p, *reinterpret_cast<typename Gemm<Row>::Shared*>(shared)}.run();
}

template <class Row>
cudaError_t launch(const Launch& launch) {
  const Params params{TiledProblem(launch, Row::kLayoutA, Row::kLayoutB), access_of(launch.out)};
  constexpr int kBytes = sizeof(typename Gemm<Row>::Shared);
  static DeviceFunction function(gemm<Row>, kBytes);
  return function.launch({params.order.count(), Row::kThreads, kBytes}, &params, launch.device,
                         launch.stream);
}

}  // namespace cutlass_ops::shallow
